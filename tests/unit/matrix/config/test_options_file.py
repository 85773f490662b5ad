"""Reading an `options_file`, in the forms that people keep one in."""

import pytest

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from runners.errors import UsageError

FLAGS = {"--lr": 1e-4, "--bf16": True, "--split": "99,1"}
FORMS = {
    "lines.txt": "# it's ours\n--lr 1e-4\n--bf16  # why\n\n--split 99,1",
    "continued.args": "--lr=1e-4 \\\r\n  --bf16 \\ \r\n  # --fp16 \\\r\n  --split '99,1' \\",
    "word_a_line.txt": "--lr\n1e-4\n--bf16\n--split\n99,1\n",
    "windows.txt": "--lr 1e-4\r\n--bf16 --split 99,1".encode("utf-16"),
    "repeated.txt": "--lr 1 --bf16 --split 99,1 --lr 1e-4",
    "list.yaml": "- --lr 1e-4\n- --bf16\n- --split: 99,1",
    "mapping.yaml": "--lr: '1e-4'\n--bf16:\n--split: 99,1",
    "list.json": '["--lr", 1e-4, "--bf16", "--split=99,1"]',
    "arrays.sh": "A=(\n  --lr 1e-4 # why\n  \"--split '99,1'\"\n)\nA+=(--bf16)",
    "strings.sh": 'LR=${LR:-1e-4}\nA="\n --lr $LR \\\n --bf16\n"\nA="$A --split 99,1"',
    "launch.sh": """
        set -e
        N=$(( $(nproc) * 2 ))
        mkdir -p "$(dirname "$OUT")"
        UNUSED=(--fp16)
        DTYPE=bf16
        A=(--lr 1e-4)
        if [[ "$DTYPE" == fp8 ]]; then A+=(--fp8-format e4m3)
        elif [ $DTYPE = bf16 ]; then A+=(--bf16)
        else A+=(--fp16); fi
        cd code && X=1 torchrun --nproc_per_node $N pretrain_gpt.py "${A[@]}" \\
            --split 99,1 "$@" 2>&1 | tee log
    """,
}
REFUSED = {
    "empty.txt": ("# nothing", "holds no options"),
    "twice.json": ('{"a": 1, "a": 2}', "a is given twice"),
    "cut.json": ('{"a": {"b": 1,\n', "not valid JSON"),
    "comment.json": ('{"a": 1 /* b', "not valid JSON"),
    "no_dashes.txt": ("--log-interval 1\nclip-grad 1.0", "'clip-grad 1.0' is neither a flag"),
    "one_dash.txt": ("--log-interval 1 -lr 3", "'-lr' is not a flag"),
    "long_dash.txt": ("--log-interval 1 \u2013lr 3", "is not a flag"),
    "quote.txt": ("--save 'here", "a quote is left open"),
    "array.sh": ("A=(\n--bf16", "left open"),
    "sourced.sh": ("source a.sh\npython t.py --seed 1 ${MODEL_ARGS[@]}", "does not say what"),
    "two.sh": ("python a.py --bf16\npython b.py --fp16", "more than one Python program"),
    "doubling.sh": ("A=xx\n" + "A=$A$A\n" * 40, "expands to over"),
}


@pytest.fixture
def load(write, tmp_path):
    def load_file(name, content):
        write(name, content)
        write("backend/ours.yaml", f"options_file: {name}")
        return load_backend(Catalog([tmp_path]), "ours").options_file

    return load_file


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_flags(load, name):
    file = load(name, FORMS[name])
    assert (file.content, file.conditional) == (FLAGS, ())


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused(load, name):
    with pytest.raises(UsageError, match=REFUSED[name][1]):
        load(name, REFUSED[name][0])


def test_json_may_have_comments_and_trailing_commas(load):
    assert load("a.json", '\ufeff// ours\n{"a": {"b": 5e8,}, # why\n}').content == {"a": {"b": 500_000_000}}


@pytest.mark.parametrize(
    "line",
    [
        'if [ -n "$X" ]; then A="$A --lr 2"; fi',
        'if [ 1 = 1 ] && [ -n "$X" ]; then A="$A --lr 2"; fi',
        '[ -n "$X" ] && A="$A --lr 2"',
        'case $X in\n a) A+=" --lr 2";;\nesac',
    ],
)
def test_a_flag_under_an_unknown_condition_is_marked(load, line):
    assert load("a.sh", f'A="--bf16 --lr 1"\n{line}').conditional == ("--lr",)


def test_the_file_may_have_the_name_of_its_backend(load):
    assert load("ours.yaml", "swiglu: yes").content == {"swiglu": True}


def test_a_missing_file_is_refused(write, tmp_path):
    write("backend/ours.yaml", "options_file: absent.json")
    with pytest.raises(UsageError, match=r"there is no file absent\.json"):
        load_backend(Catalog([tmp_path]), "ours")
