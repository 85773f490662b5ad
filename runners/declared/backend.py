"""What a backend file says, resolved down to plain values."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from runners.base.records import Record
from runners.base.schema import as_list
from runners.declared.check_specs import Check
from runners.declared.commands import Fit, Script, Serve
from runners.generation import Form
from runners.options_file import OptionsFile
from runners.recipe import BalancingLoss, LossMean

Device = Literal["cpu", "cuda"]


class Workaround(Record):
    """A change that avoids a known fault. With it, the cell must pass."""

    options: dict[str, Any] = {}
    loss_scale: PositiveFloat | None = None
    input: dict[str, Any] = {}
    before_build: tuple[str, ...] = ()  # a script takes no other kind of patch
    after_build: tuple[str, ...] = ()


class ExpectedFailure(Record):
    reason: str
    max_error: PositiveFloat
    covers_nan: bool = False  # and infinite values, which have no error to compare with the bound


class KnownFault(ExpectedFailure):
    """An engine's confirmed bug. Every condition that is given must hold."""

    checks: tuple[Check, ...]
    name: str | None = None  # for `accept_faults`
    is_accepted: bool = True  # false once a user's file has inherited it from a shipped one
    versions: dict[str, str] = {}  # package: specifier
    without: tuple[str, ...] = ()  # packages that the ranks cannot import
    devices: tuple[Device, ...] = ()
    dtypes: tuple[str, ...] = ()
    layout: tuple[str, ...] = ()  # parts such as `pp` or `pp2`; `!zero` is a part that is absent
    reload_layout: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    options: dict[str, Any] = {}  # dotted path: value; null matches an option that is not set
    config: dict[str, Any] = {}  # the same, for the model's Hugging Face config
    strict: bool = True  # false: it shows only in some of these cells, so a pass is no `xpass`
    crashes: bool = False  # it may also end in an `error`, which only a run by the workaround excuses
    workaround: Workaround | None = None


class Patches(Record):
    before_build: tuple[str, ...] = ()
    after_build: tuple[str, ...] = ()


class Declarations(Record):
    """What a backend's class says of itself."""

    spec: str | None
    methods: tuple[str, ...]
    layout_parts: tuple[str, ...]
    reports_layers: bool
    restores_optimizer: bool


class Backend(Record):
    name: str
    target: str
    is_shipped: bool = False  # if not, it stands for someone's own training
    spec: str | None = None  # the import path of its BackendSpec
    declared: Declarations | None = None  # read from the class if the backend file names no spec
    packages: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    accumulate_in_fp32: bool = False
    loss_mean: LossMean | None = None  # None: what the options imply, or else `tokens`
    balancing_loss: BalancingLoss | None = None  # None: the engine's own definition
    objective: str | None = None  # the import path of a loss other than the cross entropy
    lora: dict[str, Any] | None = None
    frozen: tuple[str, ...] = ()
    autocast: bool = False
    script: Script | None = None
    fit: Fit | None = None
    resume_with: tuple[str, ...] = ()  # the words that make the script start from its own checkpoint
    ignore_critic: bool = False  # the user asks about the policy alone
    serve: Serve | None = None
    url: str | None = None  # of a server that is already running
    server_timeout: PositiveFloat = 300.0  # seconds, to start and for each answer
    sampler: str | None = None  # the name of the backend that gets this one's trained weights
    sampler_layout: str = "single"
    sends: Literal["merged", "adapter"] = "merged"  # what the sampler gets of a trained adapter
    log_probs: Form | None = None  # those that a server gives, or that a trainer's RL loss computes
    prefix_cache: bool = True  # false: the server has none, so `sync` expects no hit
    sleeps: bool = False  # a server gives up its memory before each update, and wakes for it
    options: dict[str, Any] = {}
    options_file: OptionsFile | None = None
    vary: dict[str, dict[str, dict[str, Any]]] = {}  # by axis and label, the options that a row gets
    varied: tuple[str, ...] = ()  # in a row: the options that it set, by dotted path
    unset: tuple[str, ...] = ()  # options to take away, also from `options_file`
    patches: Patches = Patches()
    must_call: tuple[str, ...] = ()
    build: str | None = None
    export: str | None = None
    taps: dict[str, str] = {}
    checkpoint: Path | None = None
    python: Path | None = None
    pip: tuple[str, ...] = ()  # requirements that are laid over the interpreter's packages
    env: dict[str, str] = {}
    known_faults: tuple[KnownFault, ...] = ()
    accept_faults: tuple[str, ...] = ()  # the names of inherited ones that are an `xfail`, and no `fail`
    plugin_paths: tuple[Path, ...] = ()

    @property
    def in_notes(self) -> str:
        """Its name in a note. All rows of `vary` share one, or the note would show hundreds of times."""
        return f"a row of {self.name.partition('+')[0]}" if self.varied else self.name

    @property
    def serve_command(self) -> list[str]:
        """The words of `serve`, followed by the options as flags."""
        assert self.serve
        words = list(self.serve.words)
        flags = {f"--{name.lstrip('-').replace('_', '-')}": value for name, value in self.options.items()}
        for flag, value in flags.items():
            if value is True:
                words.append(flag)
            elif isinstance(value, dict):
                words += [flag, json.dumps(value)]
            elif value is not None and value is not False:
                words += [flag, *map(str, as_list(value))]
        return words

    @property
    def hooks(self) -> tuple[str, ...]:
        """The user's functions and taps that some rank must use, or the cell did not test what it claims."""
        return (*self.must_call, *self.patches.after_build, *filter(None, [self.build]), *self.taps)
