"""Resolves a backend for one command: what the settings change in it, its releases and its spec."""

from collections.abc import Mapping
from pathlib import Path

from packaging.requirements import Requirement

from matrix.config.axes import AxisResolver
from matrix.config.backend.requirements import over_requirements, read_requirements
from matrix.config.settings import Settings
from matrix.planning.cell.checkpoint_folder import locate_checkpoint
from matrix.planning.cell.obstacles import InstalledBackend
from matrix.planning.probe import Prober
from runners.backends.releases import Need, first_unmet
from runners.backends.spec import ENGINE_METHODS, SAMPLER_METHODS, BackendSpec, spec_of
from runners.base.dotted import flattened, without_paths
from runners.cell import Backend, Cell, Declarations, Patches
from runners.errors import TooOld, UsageError, prefixed, unknown
from runners.jobs.specs import InspectJob
from runners.launch.site import Site
from runners.layout import PARTS

# For a class that does not load under its `pip`. No cell is then `unsupported`, so each shows that error.
_ANYTHING = Declarations(
    spec=None,
    methods=ENGINE_METHODS + SAMPLER_METHODS,
    layout_parts=PARTS,
    reports_layers=True,
    restores_optimizer=False,
)


class Backends:
    def __init__(self, settings: Settings, axes: AxisResolver, prober: Prober) -> None:
        self.settings = settings
        self.axes = axes
        self.prober = prober
        self._pip = read_requirements(settings.pip or (), "pip")
        self._resolved: dict[tuple[str, bool], tuple[Backend, InstalledBackend]] = {}
        self._declared: dict[str, Declarations] = {}

    def get(self, name: str, is_tested: bool = True) -> tuple[Backend, InstalledBackend]:
        """The resolved backend. The settings change only a tested one, and not a sampler or a twin."""
        if (name, is_tested) not in self._resolved:
            backend = self.tested(name) if is_tested else self.axes.backend(name)
            try:
                self._resolved[name, is_tested] = self._resolve(backend)
            except UsageError as error:
                raise type(error)(f"Backend {name}: {error}") from None
        return self._resolved[name, is_tested]

    def tested(self, name: str) -> Backend:
        backend, settings = self.axes.backend(name), self.settings
        if backend.url and self._pip:
            raise UsageError(f"pip= cannot change {name}, which is a running server.")
        return backend.but(
            checkpoint=settings.checkpoint or backend.checkpoint,
            pip=over_requirements(backend.pip, self._pip),
            known_faults=backend.known_faults if settings.known_faults else (),
        )

    def _resolve(self, backend: Backend) -> tuple[Backend, InstalledBackend]:
        if backend.checkpoint:
            backend = backend.but(checkpoint=locate_checkpoint(backend.checkpoint))
        installed = backend.but(pip=()) if self.settings.dry_run else backend
        versions = self.prober.versions(installed) | (_pins(backend) if self.settings.dry_run else {})
        if not backend.spec:
            # This comes first because, with too old a transformers, inspecting the class fails at import.
            _require_usable_releases(BackendSpec(), versions)
            try:
                declared = self._declarations(installed)
            except UsageError:
                if not backend.pip:
                    raise
                declared = _ANYTHING
            backend = backend.but(spec=declared.spec, declared=declared)
        spec = spec_of(backend)
        _require_usable_releases(spec, versions)
        return backend, InstalledBackend(spec, versions)

    def _declarations(self, backend: Backend) -> Declarations:
        # The rows of one file have one class.
        key = backend.but(name="", options={}, varied=(), unset=()).model_dump_json()
        if key not in self._declared:
            site = Site(backend=backend, preload=("runners.backends.rank.job", *backend.preload))
            job = InspectJob(folder=Path(), backend=backend)
            self._declared[key] = self.prober.fresh(job, site, Declarations, "declarations.json")
        return self._declared[key]


def _pins(backend: Backend) -> dict[str, str]:
    return {
        requirement.name: pin.version.removesuffix(".*")
        for requirement in map(Requirement, backend.pip)
        for pin in requirement.specifier
        if pin.operator == "=="
    }


def _require_usable_releases(spec: BackendSpec, versions: Mapping[str, str]) -> None:
    needs = [Need("matrix", package, release) for package, release in spec.oldest_releases.items()]
    if reason := first_unmet(needs, versions):
        raise TooOld(f"{reason}. Upgrade it, or name another interpreter in `python`.")


def removable(backend: Backend) -> list[str]:
    """What the setting `without` can name."""
    options = (path for path, _ in flattened(backend.options))
    return [*options, *backend.patches.before_build, *backend.patches.after_build, *backend.must_call]


def leave_out(cell: Cell, names: tuple[str, ...], must_have_them: bool = False) -> Cell:
    """The cell without these options and patches, nor the options that its row unsets."""
    backend = cell.backend
    if not (names or (backend.unset and backend.options)):
        return cell
    for name in names:
        if must_have_them and name not in removable(backend):
            with prefixed("without"):
                raise unknown(f"option or patch of {backend.name}", name, removable(backend))

    def kept(of: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in of if name not in names)

    paths = {*names, *backend.unset}
    if file := backend.options_file:
        spellings = {path: name for path, name in file.reading.spellings.items() if path not in paths}
        file = file.but(reading=file.reading.but(spellings=spellings))
    return cell.but(
        backend=backend.but(
            options=without_paths(backend.options, paths),
            options_file=file,
            patches=Patches(**{when: kept(patches) for when, patches in backend.patches}),
            must_call=kept(backend.must_call),
        )
    )
