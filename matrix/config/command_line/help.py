"""The text of `--help`."""

from matrix.config.catalog import Catalog
from matrix.config.files.yaml_file import load_yaml
from runners.cell import ALL_CHECKS
from runners.errors import UsageError

_USAGE = f"""\
matrix: is it still the same model on another engine, dtype or layout, and if not, where does it go wrong?

  python -m matrix.check -- torchrun train.py               judge your launch command as it stands
  python -m matrix +sweep=qwen2                             run a sweep
  python -m matrix +sweep=qwen2 dtype=bf16 backend=megatron replace its axes
  python -m matrix model=OWNER/NAME layout=pp2              run one cell: a Hub id, a folder or a name below
  python -m matrix --config-dir my_conf +sweep=ours         use your own sweeps and backends
  python -m matrix -m +sweep=full shards=8 'shard=range(8)' hydra/launcher=submitit_slurm
  python -m matrix.shrink OUT CELL                          cut a failing cell down
  python -m matrix.bisect PACKAGE OLD NEW -- model=NAME     find the release that changed a verdict

Settings (--cfg job prints them all, with their defaults)
  checks=[...]      {", ".join(ALL_CHECKS)}
  against=BACKEND   also check that no bit differs from that backend's
  miniature=true    shrink every model, reading only its config.json
  depth=N           run only a model's first blocks, at full width
  input=FILE        your own data: JSON Lines, Parquet, CSV, text or a saved data set
  dry_run=true      list the cells, and why any will not run
  device=cpu|cuda   by default, cuda on a machine with a GPU
  out=DIR           the folder for results; with resume=true, keep what is unchanged
  baseline=DIR      compare with an earlier run

Exit codes: 0 nothing failed; 1 something failed; 2 bad config, or nothing was measured; 130 interrupted.
"""
_LAYOUTS = "  Or join parts, as in tp2_pp2: tpN ppN dpN cpN; vpN with pp; sp with tp; epN, zeroN with dp."


def help_text(catalog: Catalog) -> str:
    sections = [listing(catalog, group) for group in ("sweep", "model", "backend", "input", "layout")]
    dtypes = f"Dtypes: {', '.join(catalog.names('dtype'))}"
    return "\n".join([_USAGE, "\n\n".join(sections), _LAYOUTS, "", dtypes])


def listing(catalog: Catalog, group: str) -> str:
    lines = [f"  {name:<20}{_description(catalog, group, name)}".rstrip() for name in catalog.names(group)]
    return "\n".join([f"{group.capitalize()}s", *lines])


def _description(catalog: Catalog, group: str, name: str) -> str:
    try:
        return str(load_yaml(catalog.file(group, name)).get("description") or "")
    except UsageError as error:
        return f"(cannot be read: {error})"
