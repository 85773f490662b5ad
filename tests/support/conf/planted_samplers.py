"""Faults in generation and in a sampler's update, each on transformers' real `generate`."""

from transformers import DynamicLayer

from runners.backends.hf.engine import HfEngine
from runners.models.hf.calls import forward_inputs


def mix_up_cache_after_96():
    """Once 96 tokens have been generated, each sequence reads its neighbour's values."""
    update = DynamicLayer.update

    def wrapping(layer, keys, values, *rest, **more):
        all_keys, all_values = update(layer, keys, values, *rest, **more)
        layer.num_passes = getattr(layer, "num_passes", 0) + 1
        return all_keys, all_values.roll(1, 0) if layer.num_passes > 96 else all_values

    DynamicLayer.update = wrapping


def count_padding_as_positions(model):
    def drop_positions(_model, arguments, options):
        return arguments, {**options, "position_ids": None}

    model.register_forward_pre_hook(drop_positions, with_kwargs=True)


def report_after_temperature(model):
    generate = model.generate

    def tempered(*arguments, **options):
        output = generate(*arguments, **options)
        output.logits = [each / model.generation_config.temperature for each in output.logits]
        return output

    model.generate = tempered


def ignore_top_p(model):
    generate = model.generate
    model.generate = lambda *arguments, **options: generate(*arguments, **options, top_p=1.0)


def compute_in_fp32(model):
    model.float()


def keep_prefix_cache(model):
    """The keys and values of the prompts are kept from their first pass, as a prefix cache keeps them."""
    update, kept = DynamicLayer.update, {}

    def cached(layer, keys, values, *rest, **more):
        if keys.shape[2] > 1:
            cached.calls += 1
            keys, values = kept.setdefault(cached.calls % model.config.num_hidden_layers, (keys, values))
        return update(layer, keys, values, *rest, **more)

    cached.calls = 0
    DynamicLayer.update = cached


class LeavesOneLayerStale(HfEngine):
    def update_weights(self, folder):
        weight = self.model.model.layers[2].mlp.down_proj.weight
        old = weight.detach().clone()
        super().update_weights(folder)
        weight.data.copy_(old)


class OnlyGenerates:
    """It shows no weights, as a server does not, and ignores its update."""

    def __init__(self, setup):
        self.engine = HfEngine(setup)

    def generate(self, request, sink):
        return self.engine.generate(request, sink)

    def update_weights(self, folder):
        pass


class HidesLateStaleLayer(OnlyGenerates):
    num_updates = 0

    def update_weights(self, folder):
        weight = self.engine.model.model.layers[1].self_attn.v_proj.weight
        old, self.num_updates = weight.detach().clone(), self.num_updates + 1
        self.engine.update_weights(folder)
        if self.num_updates == 2:
            weight.data.copy_(old)


class NeverHitsItsCache(OnlyGenerates):
    def generate(self, request, sink):
        return [generation.but(num_cached=0) for generation in self.engine.generate(request, sink)]

    def update_weights(self, folder):
        self.engine.update_weights(folder)


class GivesLogProbs:
    offset = 0

    def __init__(self, setup):
        self.model = HfEngine(setup).model.eval()

    def forward(self, batch, sink):
        for microbatch in batch.microbatches():
            logits = self.model(**forward_inputs(self.model, microbatch)).logits
            chosen = logits.log_softmax(-1).gather(-1, microbatch.labels.clamp(min=0)[..., None])[..., 0]
            sink.log_probs(chosen + self.offset, microbatch.labelled_tokens)


class GivesWrongLogProbs(GivesLogProbs):
    offset = 1e-3


def export_own_shards(modules):
    """Under tp it gathers nothing, so each rank hands over its part as if that were the whole."""
    (model,) = modules
    for name, parameter in model.named_parameters():
        yield name, parameter.to_local() if hasattr(parameter, "to_local") else parameter
