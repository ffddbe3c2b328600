"""The four tests of `dpdk-test-mldev`, with its options and files."""

from collections.abc import Callable

from mldev.conformance.control import device_ops, model_ops
from mldev.conformance.inference import inference_interleave, inference_ordered
from mldev.conformance.options import FileList, Options
from mldev.conformance.report import Report, Result
from mldev.device.device import Device
from mldev.errors import MLDevError
from mldev.files.outputs import check_outputs

__all__ = ["FileList", "Options", "Report", "Result", "run_test"]

_TESTS = {
    test.__name__: test for test in (device_ops, model_ops, inference_ordered, inference_interleave)
}


async def run_test(
    options: Options,
    device: Device | None = None,
    advance: Callable[[int], object] = lambda count: None,
) -> Report:
    """Run one test on `device`, which must not be started, or on a new one.

    What goes wrong on the way is in the report, not raised. `advance` is told of finished ops.
    """
    report = Report(test=options.test, advance=advance)
    try:
        check_outputs(options.files_written(), options.files_read())
        await _TESTS[options.test](device or Device(device_id=options.dev_id), options, report)
    except (MLDevError, OSError) as error:
        report.fail(str(error))
    return report
