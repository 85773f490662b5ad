"""Tokens and labels, through a real tokenizer."""

import json
import shutil
from types import SimpleNamespace

import pytest

from matrix.config.data.input_file import from_path
from matrix.planning.models import hub
from runners.cell import Input
from runners.declared.prompts import Chat, Message, Tokens
from runners.errors import UsageError
from runners.models.inputs.job import make_batch
from runners.models.inputs.tokenizing import Encoder

TURNS = [
    ("system", "Be brief."),
    ("user", "2+2?"),
    ("assistant", "<think>hm</think>Four, é."),
    ("user", "Yes. Sure?"),
]
CHAT = tuple(Message(role=role, content=text) for role, text in [*TURNS, ("assistant", "Yes.")])
FRAME = (
    "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s\n{%% endfor %%}"
    "{{ '<|im_start|>assistant\n' * add_generation_prompt }}"
)
# Like Qwen3's, it keeps the reasoning of the last turn only.
REWRITING = FRAME % "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>"
# Like Phi-3's, it ends with a token of its own unless it asks for an answer.
CLOSING = FRAME % "{{ m.content }}<|im_end|>" + "{{ '<|endoftext|>' * (not add_generation_prompt) }}"
MARKING = (
    FRAME
    % "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|im_end|>"
)


@pytest.fixture
def model_with(tmp_path):
    def make(template=""):
        source = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None, with_weights=True, with_code=False)
        shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
        if template:
            (tmp_path / "model" / "chat_template.jinja").write_text(template)
        traits = SimpleNamespace(vocab_size=49152, max_positions=8192, vision=None)
        return SimpleNamespace(
            name="smol", miniature=False, folder=tmp_path / "model", trust_remote_code=False, traits=traits
        )

    return make


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("", "<think>hm</think>Four, é.<|im_end|>Yes.<|im_end|>"),
        (REWRITING, "Four, é.<|im_end|>Yes.<|im_end|>"),
        (CLOSING, "<think>hm</think>Four, é.<|im_end|>Yes.<|im_end|>\n<|endoftext|>"),
        (MARKING, "<think>hm</think>Four, é.Yes."),
    ],
    ids=["own", "rewriting", "closing", "marking"],
)
def test_the_assistants_turns_are_labelled(model_with, template, said):
    encoder = Encoder(model_with(template))
    tokens, tokenizer = encoder.encode(CHAT), encoder._tokenizer
    plain = [{"role": each.role, "content": each.content} for each in CHAT]
    assert list(tokens.ids) == tokenizer.apply_chat_template(plain, return_dict=False)
    assert tokenizer.decode([label for label in tokens.labels if label >= 0]) == said


def test_tokens_that_were_saved_give_the_batch_of_their_conversations(model_with, write):
    model = model_with()
    rows = [{"question": f"What follows {n}?", "answer": f"After {n} comes {n + 1}."} for n in range(20)]
    spec = from_path(str(write("text.json", json.dumps(rows)))).drawn(0, None)
    encoded = map(Encoder(model).encode, spec.prompts)
    saved = write(
        "ids.json", json.dumps([{"input_ids": each.ids, "labels": each.labels} for each in encoded])
    )
    batch = make_batch(spec, model, 0)
    assert make_batch(from_path(str(saved)).drawn(0, None), model, 0) == batch
    for document in batch.documents:
        assert 0 < sum(label >= 0 for label in document.labels) < len(document.ids) / 2
        assert all(
            label in (-100, after) for label, after in zip(document.labels, document.ids[1:], strict=False)
        )


def test_a_template_that_refuses_a_row_or_drops_its_tool_calls_says_so(model_with):
    model = model_with("{{ raise_exception('no system') if messages[0].role == 'system' }}" + REWRITING)
    with pytest.raises(UsageError, match="prompt 1: the chat template of smol refuses it: no system"):
        make_batch(Input(name="any", prompts=(CHAT,)), model, 0)
    encoder, calls = Encoder(model), {"tool_calls": [{"function": {"name": "adder"}}]}
    encoder.encode((CHAT[1], Message(role="assistant", content="", extra=calls)))
    assert list(encoder.remarks) == ["Its chat template leaves out tool calls."]


def test_a_templates_error_does_not_quote_the_row(model_with):
    model = model_with("{{ raise_exception('Bad turn: ' + messages[0].content) }}")
    with pytest.raises(UsageError, match=r"refuses it: TemplateError$"):
        make_batch(Input(name="any", prompts=(CHAT,)), model, 0)


def test_arguments_are_parsed_for_a_template_that_takes_only_a_mapping(model_with):
    template = "{% for name, value in messages[0].tool_calls[0].function.arguments | items %}{{ name }}"
    encoder = Encoder(model_with(template + "={{ value }}{% endfor %}"))
    calls = {"tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    tokens = encoder.encode(Chat(messages=[Message(role="assistant", content="", extra=calls)]))
    assert encoder._tokenizer.decode(tokens.ids) == "a=1"


def test_a_token_beyond_the_vocabulary_is_refused(model_with):
    with pytest.raises(UsageError, match="the token 50000, which smol has no embedding for"):
        make_batch(Input(name="any", prompts=(Tokens(ids=(1, 2), labels=(1, 50000)),)), model_with(), 0)
