"""A fault that is planted inside ms-swift."""


def average_microbatch_means():
    """Its template gives each microbatch the same weight, however many labels it has."""
    from swift.template import Template

    def compute_sft_loss(_template, model, inputs, num_items_in_batch=None, trainer=None):
        outputs = model(**inputs)
        outputs.loss = outputs.loss / trainer.args.gradient_accumulation_steps
        return outputs

    Template.compute_sft_loss = compute_sft_loss
