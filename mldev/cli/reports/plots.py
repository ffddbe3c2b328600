"""The page's plots. Matplotlib is given no user's text: the page writes the legends."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import attrs
import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mldev.cli.output import format_seconds
from mldev.cli.reports.plan_text import curve_title, deciding_term, share_of_limit
from mldev.harness import Plan, Point, Report
from mldev.harness.report.figures import StreamFigures, Summary

# Okabe and Ito's palette, which stays distinct with colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MARK = "#555555"
_LATENCIES = attrs.fields_dict(Summary)


class Plot(NamedTuple):
    title: str
    caption: str
    svg: bytes
    legend: list[tuple[str, str]]


def plot_report(report: Report) -> list[Plot]:
    plots = [_latency_over_time, _arrivals_over_time, _distribution, _depth_over_time]
    if any(len(model.batch_sizes) > 1 for model in report.models):
        plots.append(_batch_sizes)
    return [plot(report) for plot in plots]


def plot_plan(plan: Plan) -> list[Plot]:
    plots = [*_configurations(plan), *([_latency_against_load(plan)] if plan.curve else [])]
    if plan.pick:
        picked = [
            p._replace(title=f"{p.title}, at the pick") for p in plot_report(plan.pick.report)
        ]
        plots += picked[2:]
        plots[2:2] = picked[:2]  # Latency and arrivals share the second row.
    return plots


def _configurations(plan: Plan) -> Iterator[Plot]:
    """How near each configuration comes to its SLOs, by the first number that was varied."""
    terms = [(p, deciding_term(p.report, _LATENCIES)[1]) for p in plan.configurations]
    marks = [(p, share) for p, term in terms if (share := share_of_limit(term)) < np.inf]
    for name in plan.configurations[0].settings if marks else ():
        values = [point.settings[name] for point, _ in marks]
        if all(type(value) in (int, float) for value in values) and len(set(values)) > 1:
            yield _against_setting(name, marks, plan.pick)
            return


def _against_setting(name: str, marks: list[tuple[Point, float]], pick: Point | None) -> Plot:
    axes = _axes("", "measured / limit")
    for passed, marker, colour in (True, "o", _COLOURS[0]), (False, "x", _COLOURS[1]):
        own = [(point, share) for point, share in marks if point.report.passed == passed]
        values, shares = [point.settings[name] for point, _ in own], [share for _, share in own]
        sizes = [90 if point == pick else 20 for point, _ in own]
        axes.scatter(values, shares, sizes, colour, marker=marker)
    axes.axhline(1, color=_MARK, linestyle="--", linewidth=1)
    _fit_scale(axes, ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    caption = "A mark is a configuration's worst latency term."
    caption += " The large one is the pick." if pick else ""
    return _plot(axes, f"Latency against {name}", caption, ["SLOs met", "missed"])


def _latency_against_load(plan: Plan) -> Plot:
    rates = [point.rate for point in plan.curve]
    streams = plan.curve[0].report.streams
    # Streams with an SLO come first, in case there are too many to draw.
    order = sorted(range(len(streams)), key=lambda index: not streams[index].slo)
    latency = _axes("offered ops/s", "latency")
    for index, colour in zip(order, _COLOURS, strict=False):
        limits = _limits(streams[index])
        for metric in limits or ["p99"]:
            values = [getattr(point.report.streams[index].latency, metric) for point in plan.curve]
            latency.plot(rates, _floats(values), "o-", color=colour, markersize=3)
        for limit in limits.values():
            latency.axhline(limit, color=colour, linestyle="--", linewidth=1)
    _fit_scale(latency)
    if plan.pick:
        latency.axvline(plan.pick.rate, color=_MARK, linewidth=1)
    names = [f"{streams[i].name} ({', '.join(_limits(streams[i])) or 'p99'})" for i in order]
    caption = "Dashes are SLOs." + (" The upright line is the pick's load." if plan.pick else "")
    return _plot(latency, curve_title(plan), caption, names)


def _distribution(report: Report) -> Plot:
    axes = _axes("percentile", "latency")
    for stream, colour in zip(report.streams, _COLOURS, strict=False):
        fractions, latencies = np.reshape(stream.distribution, (-1, 2)).T
        axes.plot(-np.log10(1 - fractions), latencies, ".-", color=colour, markersize=3)
        for limit in _limits(stream).values():
            axes.axhline(limit, color=colour, linestyle="--", linewidth=1)
    labels = {0: "0", np.log10(2): "50", 1: "90", 2: "99", 3: "99.9", 4: "99.99", 5: "99.999"}
    axes.xaxis.set_major_locator(ticker.FixedLocator(list(labels)))
    axes.xaxis.set_major_formatter(ticker.FixedFormatter(list(labels.values())))
    _fit_scale(axes)
    caption = "Successful ops, from scheduled arrival to dequeue. Dashes are SLOs."
    return _plot(axes, "Latency distribution", caption, [stream.name for stream in report.streams])


def _latency_over_time(report: Report) -> Plot:
    axes, times = _time_axes(report, "latency")
    for stream, colour in zip(report.streams, _COLOURS, strict=False):
        means, peaks = _floats(stream.mean_latency_series), _floats(stream.max_latency_series)
        axes.plot(times, means, ".-", color=colour, markersize=3)
        axes.fill_between(times, means, peaks, color=colour, alpha=0.15, linewidth=0)
        for limit in _limits(stream).values():
            axes.axhline(limit, color=colour, linestyle="--", linewidth=1)
    _fit_scale(axes)
    caption = "By time of arrival. The line is the mean, and the shade reaches the maximum."
    caption += " Dashes are SLOs." if report.slo_met is not None else ""
    return _plot(axes, "Latency over time", caption, [stream.name for stream in report.streams])


def _arrivals_over_time(report: Report) -> Plot:
    axes, times = _time_axes(report, "ops offered a second")
    for stream, colour in zip(report.streams, _COLOURS, strict=False):
        axes.plot(times, stream.arrival_rate_series, color=colour)
    axes.set_ylim(bottom=0)
    caption = f"The mean in each window of {format_seconds(report.window)}."
    return _plot(axes, "Arrival rate over time", caption, [s.name for s in report.streams])


def _depth_over_time(report: Report) -> Plot:
    axes, times = _time_axes(report, "ops in flight")
    for queue, colour in zip(report.queue_pairs, _COLOURS, strict=False):
        axes.plot(times, queue.depth_series, color=colour)
        peaks = queue.max_depth_series
        axes.fill_between(times, queue.depth_series, peaks, color=colour, alpha=0.15, linewidth=0)
    axes.set_ylim(bottom=0)
    names = [f"queue pair {index}" for index in range(len(report.queue_pairs))]
    caption = "The line is the mean, and the shade reaches the highest."
    return _plot(axes, "Queue depth over time", caption, names)


def _batch_sizes(report: Report) -> Plot:
    axes = _axes("batches in a run", "share of the model's runs")
    models = report.models[: len(_COLOURS)]
    width = 0.8 / len(models)
    for index, (model, colour) in enumerate(zip(models, _COLOURS, strict=False)):
        offset = (index - (len(models) - 1) / 2) * width
        shares = [runs / model.runs for runs in model.batch_sizes.values()]
        axes.bar([size + offset for size in model.batch_sizes], shares, width, color=colour)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    caption = "Waiting ops of one model merge into a run."
    return _plot(axes, "Batch sizes", caption, [model.name for model in report.models])


def _limits(stream: StreamFigures) -> dict[str, float]:
    return {check.metric: check.limit for check in stream.slo if check.metric in _LATENCIES}


def _floats(values: Sequence[float | None]) -> list[float]:
    return [np.nan if value is None else value for value in values]


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(6, 3.4), layout="constrained").add_subplot()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e4e4e4")
    return axes


def _time_axes(report: Report, y_label: str) -> tuple[Axes, list[float]]:
    axes = _axes("seconds (the warm-up is grey)" if report.warmup else "seconds", y_label)
    axes.set_xlim(0, report.duration)
    axes.axvspan(0, report.warmup, color="#ececec", linewidth=0)
    windows = range(len(report.queue_pairs[0].depth_series))
    return axes, [(index + 0.5) * report.window for index in windows]


def _fit_scale(axes: Axes, labels: ticker.Formatter | None = None) -> None:
    """Use a log scale where the values span enough to need one. They are seconds by default."""
    low, high = axes.dataLim.intervaly
    if 0 < low < high / 20:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        if high < low * 1000:
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        axes.set_ylim(0, 1.1 * high if high > 0 else 1)
    axes.yaxis.set_major_formatter(labels or ticker.EngFormatter("s"))


def _plot(axes: Axes, title: str, caption: str, names: Sequence[str]) -> Plot:
    if len(names) > len(_COLOURS):
        caption += f" Only {len(_COLOURS)} of {len(names)} are drawn."
    svg = io.BytesIO()
    with rc_context({"svg.hashsalt": "mldev"}):  # The same run gives the same page.
        cast(Figure, axes.figure).savefig(svg, format="svg", metadata={"Date": None})
    return Plot(title, caption, svg.getvalue(), list(zip(names, _COLOURS, strict=False)))
