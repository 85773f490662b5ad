"""Faults around adapters and frozen weights."""

import torch


def thaw_embedding(model):
    model.get_input_embeddings().weight.requires_grad_()


def decay_frozen_norm(model):
    """As an optimizer does that decays every weight that it is given."""

    @torch.no_grad()
    def decay(norm, *_):
        norm.weight.mul_(1 - 1e-7)

    model.model.norm.register_full_backward_hook(decay)


def export_without_scale(modules):
    (wrapper,) = modules
    for module in wrapper.modules():
        if isinstance(getattr(module, "scaling", None), dict):
            module.scaling["default"] = 1.0
    return wrapper.merge_and_unload().named_parameters()


def export_untied(modules):
    """The head gets its own weight first, so that each end of a tied model keeps its own update."""
    (wrapper,) = modules
    head = wrapper.get_base_model().get_output_embeddings().get_base_layer()
    head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    return wrapper.merge_and_unload().state_dict().items()


def export_base_model(modules):
    (wrapper,) = modules
    return wrapper.unload().named_parameters()


def save_in_bf16():
    """As a trainer does that casts all that it saves to the model's dtype."""
    import peft

    save = peft.PeftModel.save_pretrained

    def rounded(wrapper, folder, state_dict, **options):
        save(
            wrapper,
            folder,
            state_dict={key: value.bfloat16() for key, value in state_dict.items()},
            **options,
        )

    peft.PeftModel.save_pretrained = rounded


def save_default_alpha(model):
    """The layers have their scale already, so only the saved config is wrong."""
    model.peft_config["default"].lora_alpha = 16


def load_no_optimizer():
    import deepspeed

    load = deepspeed.DeepSpeedEngine.load_checkpoint

    def weights_alone(engine, *arguments, **options):
        return load(engine, *arguments, **options, load_optimizer_states=False)

    deepspeed.DeepSpeedEngine.load_checkpoint = weights_alone
