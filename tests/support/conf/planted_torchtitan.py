"""Faults that are planted inside torchtitan."""


def lose_last_chunk():
    """Its chunked loss hands the model no gradient for the last positions of each row."""
    from torchtitan.components.loss import GradAccumulator

    add = GradAccumulator.add

    def add_all_but_last(accumulator, gradient):
        is_last = accumulator._next_idx == accumulator.num_chunks - 1
        add(accumulator, gradient * (not is_last))

    GradAccumulator.add = add_all_but_last


def attend_across_documents():
    from torchtitan.models.common import decoder

    decoder.get_efficient_causal_mask_mod_for_packed_document = lambda _: decoder.get_causal_mask_mod()
