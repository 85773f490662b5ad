"""With model=own, a GPTModel's settings give back the Hugging Face model that they were made from."""

import inspect

import pytest
import yaml

from matrix.config.files.paths import CONF

pytestmark = pytest.mark.trainers


def traits_of(name):
    from runners.models.describe.job import describe
    from runners.models.hf.config import parse_config

    fields = yaml.safe_load((CONF / "model" / f"{name}.yaml").read_text())["config"]
    return describe(parse_config(fields, None, False))


def describe_gpt_model(traits, folder, **changes):
    import torch.nn.functional as F
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

    from runners.backends.megatron.settings.translate import model_settings, transformer_settings
    from runners.backends.script.megatron.own_config import describe_and_stop

    is_gpt2 = traits.model_type == "gpt2"
    activation = {"activation_func": F.gelu if is_gpt2 else F.silu, "bias_activation_fusion": is_gpt2}
    config = TransformerConfig(**transformer_settings(traits) | activation | changes)
    defaults = {name: given.default for name, given in inspect.signature(GPTModel).parameters.items()}
    describe_and_stop(folder, config, defaults | model_settings(traits) | {"vocab_size": traits.vocab_size})


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "llama_linear", "mistral", "qwen3", "mixtral", "qwen3_moe"]
)
def test_the_family_and_its_parameters_come_back(name, tmp_path):
    from runners.backends.script.models.own_build import Described
    from runners.jobs.outputs import OWN_DESCRIPTION
    from runners.jobs.specs import Description

    traits = traits_of(name)
    with pytest.raises(Described):
        describe_gpt_model(traits, tmp_path)
    found = Description.read(tmp_path / OWN_DESCRIPTION).traits
    assert (found.model_type, found.windows) == (traits.model_type, traits.windows)
    assert found.parameters.shapes == traits.parameters.shapes


def test_a_setting_that_no_family_has_is_named(tmp_path):
    from runners.recipe import CannotFollow

    with pytest.raises(CannotFollow, match="rotary_interleaved=True, which the nearest family, llama,"):
        describe_gpt_model(traits_of("llama"), tmp_path, rotary_interleaved=True)
