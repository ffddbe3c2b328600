"""The extended statistics of models, under DPDK's names."""

from collections.abc import Iterable, Sequence

from mldev.device.catalog import Catalog
from mldev.device.deployment import Deployment
from mldev.errors import ValidationError


def model_xstats(model: Deployment) -> dict[str, int]:
    stats = model.scheduled.counts.xstats()
    return {f"{model.info.name}-{stat}": value for stat, value in stats.items()}


def reset_xstats(
    catalog: Catalog, models: Sequence[Deployment], names: Iterable[str] | None
) -> None:
    known = {name for model in models for name in model_xstats(model)}
    wanted = None if names is None else {names} if isinstance(names, str) else set(names)
    if unknown := (wanted or set()) - known - catalog.xstats().keys():
        raise ValidationError(f"no extended statistic is named {sorted(unknown)}")
    for model in models:
        for stat in model.scheduled.counts.xstats():
            if wanted is None or f"{model.info.name}-{stat}" in wanted:
                model.scheduled.counts.reset_xstat(stat)
