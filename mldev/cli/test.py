"""`mldev test`, which takes the command lines of `dpdk-test-mldev`."""

# ruff: noqa: PT028  (`test` is the command, and no pytest test.)

import asyncio
from typing import Annotated, Any

import attrs
import typer

from mldev.cli.destinations import claim
from mldev.cli.options import Backend, Batched, Rounding, Signature, backend_options
from mldev.cli.output import JsonFlag, print_error, print_json, print_line, progress_bar
from mldev.conformance import FileList, Options, Report, Result, run_test
from mldev.conformance.options import TESTS, parse_count, parse_models

_RULE = "-" * 80
_STYLES = {Result.SUCCESS: "green", Result.FAILED: "red", Result.UNSUPPORTED: "yellow"}


def without_eal_options(arguments: list[str]) -> list[str]:
    """Drop all before "--". It chooses cores and PCI devices, and there are none to choose."""
    return arguments[arguments.index("--") + 1 :] if "--" in arguments else arguments


def _flag(name: str, help: str, metavar: str | None = "N") -> Any:
    """Typer would spell the underscores as hyphens."""
    return typer.Option(f"--{name}", help=help, metavar=metavar)


def test(
    name: Annotated[str, _flag("test", ", ".join(TESTS), "NAME")] = "device_ops",
    models: Annotated[str | None, _flag("models", "Up to 8, for model_ops.", "A,B,...")] = None,
    filelist: Annotated[
        list[str] | None,
        _flag("filelist", "model,input,output[,reference]. Give it once per model.", "FILES"),
    ] = None,
    repetitions: Annotated[str, _flag("repetitions", "Ops per model; 1K is 1,024.")] = "1",
    burst_size: Annotated[str, _flag("burst_size", "Ops per enqueue, up to 256.")] = "1",
    queue_pairs: Annotated[str, _flag("queue_pairs", "Queue pairs that share the ops.")] = "1",
    queue_size: Annotated[str, _flag("queue_size", "Ops in flight on each queue pair.")] = "1",
    tolerance: Annotated[
        float,
        _flag("tolerance", "Allowed deviation of each element from the reference.", "PERCENT"),
    ] = 0.0,
    quantized_io: Annotated[
        bool, _flag("quantized_io", "The files hold the model's own types, not float32.", None)
    ] = False,
    stats: Annotated[bool, _flag("stats", "Print statistics, latency and rate.", None)] = False,
    debug: Annotated[bool, _flag("debug", "Print options; write wrong results.", None)] = False,
    dev_id: Annotated[str, _flag("dev_id", "The id that the device gets.")] = "0",
    socket_id: Annotated[str, _flag("socket_id", "Checked, and otherwise ignored.")] = "-1",
    backend: Backend = None,
    rounding: Rounding = None,
    batched: Batched = None,
    signature: Signature = None,
    json: JsonFlag = False,
) -> None:
    """Run a test of dpdk-test-mldev.

    EAL options before "--" are ignored. The exit status is 1 if the test fails.

    \b
    Example: mldev test --test=inference_ordered --filelist tones.tflite,in.bin,out.bin \\
                 --queue_pairs 4 --queue_size 16 --burst_size 8 --repetitions 1K --stats
    """
    counts: dict[str, Any] = {
        "repetitions": repetitions,
        "burst_size": burst_size,
        "queue_pairs": queue_pairs,
        "queue_size": queue_size,
        "dev_id": dev_id,
        "socket_id": socket_id,
    }
    counts = {flag: parse_count(flag, text) for flag, text in counts.items()}
    options = Options(
        test=name,
        models=() if models is None else parse_models(models),
        filelist=[FileList.parse(text) for text in filelist or ()],
        tolerance=tolerance,
        quantized_io=quantized_io,
        stats=stats,
        debug=debug,
        backend=backend,
        backend_options=backend_options(rounding),
        batched=batched,
        signature=signature,
        **counts,
    )
    claim(options.files_written(), options.files_read())
    if debug and not json:
        for flag, value in attrs.asdict(options, value_serializer=_as_text).items():
            print_line(f"{flag:>16} : {value}")
    with progress_bar(name, options.repetitions * len(options.filelist) or None) as advance:
        report = asyncio.run(run_test(options, advance=advance))
    for message in report.messages:
        print_error(message)
    if json:
        print_json(attrs.asdict(report, filter=attrs.filters.exclude("advance")))
    else:
        _print_report(report, stats)
    raise typer.Exit(1 if report.result is Result.FAILED else 0)


def _as_text(_instance: object, _field: object, value: object) -> object:
    return value if isinstance(value, tuple | list | FileList) else str(value)


def _print_report(report: Report, with_rates: bool) -> None:
    for step, passed in report.steps.items():
        print_line(f"{step}: {'Passed' if passed else 'Failed'}")
    blocks = list(report.statistics)
    for measured in report.measurements if with_rates else ():
        rates = {
            "Average End-to-End Latency (ns)": round(measured.average_latency * 1e9),
            "Average Throughput (inferences / second)": round(measured.throughput),
        }
        blocks.append((f"Inference Statistics: {', '.join(measured.models)}", rates))
    for title, values in blocks:
        rows = [f" {name:<64} = {value}" for name, value in values.items()]
        for line in (_RULE, f" {title}", _RULE, *rows, _RULE):
            print_line(line)
    print_line(f"Result: {report.result}", _STYLES[report.result])
