import gzip
import json
import random

import attrs
import pytest
from fuzz.tables import SAMPLES, read_or_refuse

from mldev.errors import ValidationError
from mldev.timing import ModelTraits, Table
from mldev.timing.table import MAX_FILE_BYTES


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "table"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Table.load(path, **options)

    return load


def test_a_saved_table_loads_as_it_was(tmp_path):
    table = Table.from_samples({1: [1e-3, 3e-3], 8: [0.01]}, about={"model": "naïve"})
    table = attrs.evolve(table, sequence=[0.75, 0.25], host=[1.0, 2.0])
    table.save(tmp_path / "t.json")
    assert json.loads((tmp_path / "t.json").read_text())["version"] == 1
    loaded = Table.load(tmp_path / "t.json")
    assert loaded == table
    assert (loaded.times, loaded.spread) == ({1: 2e-3, 8: 0.01}, {1: (1e-3, 3e-3)})
    assert loaded.about == {"model": "naïve"}
    steady = Table.load(tmp_path / "t.json", spread=False, switch=1.0)
    assert steady == Table({1: 2e-3, 8: 0.01}, switch=1.0, host=[1.5])


def test_what_was_added_to_the_measurements_is_saved_too(tmp_path):
    table = Table({1: 1e-3}, per_unit=1e-4, jitter=0.2, switch=0.5)
    table.save(tmp_path / "t.json")
    assert Table.load(tmp_path / "t.json") == table
    assert Table.load(tmp_path / "t.json", jitter=0) == attrs.evolve(table, jitter=0)


@pytest.mark.parametrize(
    "text",
    [
        "batch,ms\n1,2.5\n8,1250\n",
        "\ufeffBatch Size,Latency (ms)\r\n8,1250\r\n\r\n1,2.5\r\n,\r\n",
        "batch_size,seconds\r1,0.0025\r8,1.25",
        "Our card, May\n\nnb_batches;time [µs]\n1;2 500\n8;1.250.000,0\nMeasured warm\n",
        "sep=;\nbatches;Zeit in ms\n1;2,5\n8;1250\n",
        "batchSize\ttimeMs\n1.0\t2.5\n8.0\t1.25E+03\n",
        '# a comment\n"BS", "ms/batch"\n"1", "2.5"\n"8", "1,250"\n',
        "batch,time\n,ms\n1,2.5\nbatch,time\n8,1250\n",
        "batch,time\n1,2.5 ms\n8,1.25s\n",
        "#,batch,ms\n1,1,2.5\n2,8,1250\n",
        "1,2500us\n8,1.25 s\n",
        "Batch sizes\n1,2500us\n8,1.25 s\n",
        "driver,535\nResults\n1,2500us\n8,1.25 s\n",
        "2024-05-17 09:30,\n1,2500us\n8,1.25 s\n",
        ",batch,images/s,mean ms,p99 ms,ms/image\n0,1,400,2.5,3,2.5\n1,8,6.4,1250,1300,156\n",
        "run,card,batch,ms\n1,T4,1,2\n2,T4,1,3\n1,T4,8,1250\n",
        "batch,latency (ms),p99 (ms),max (ms)\n1,2.5,3,4\n8,1250,1300,1400\n",
        "Batch sizes\n#,batch,ms\n1,1,2.5\n2,8,1250\n",
        "batch,time (mSec)\n1,2.5\n8,1250\n",
        '{"batch_size": 1, "latency_ms": 2.5}\n{"latency_ms": 1250, "batch_size": 8}\n',
        "batch,compile_time_s,latency (ms)\n1,30,2.5\n8,40,1250\n",
        '{"batch": 1, "ms": {"mean": 2.5, "p99": 9}}\n{"batch": 8, "ms": {"mean": 1250}}\n',
        "batch,latency under load (ms)\n1,2.5\n8,1250\n",
        "batch,T4 mean (ms),T4 p99 (ms)\n1,2.5,3\n8,1250,1300\n",
        "batch,ms,fps\n1,2,500\n1,3,333\n8,1250,6.4\n",
        *(
            f"batch,{other},latency (ms)\n1,7,2.5\n8,9,1250\n"
            for other in ("avg queue time", "Avg Power", "avg_fps", "mean_ips", "imgs_sec")
        ),
        pytest.param(gzip.compress(b"batch,ms\n1,2.5\n8,1250\n"), id="gzip"),
    ],
)
def test_csv_as_people_save_it(load, text):
    assert load(text).times == pytest.approx({1: 0.0025, 8: 1.25})


@pytest.mark.parametrize("name", ["t.jsonl", "t.ndjson"])
def test_a_name_tells_one_line_of_json_from_a_stored_table(tmp_path, name):
    (tmp_path / name).write_text('{"batch": 1, "ms": 2}\n')
    assert Table.load(tmp_path / name).times == {1: 0.002}


def test_options_settle_what_a_csv_leaves_open(load):
    assert load("1,2\n8,3\n", unit="ms").times == {1: 0.002, 8: 0.003}
    assert load("batch,p50 (s),p99 (s)\n1,2,3\n", column="p99").times == {1: 3}
    assert load("batch,T4,A100\n1,2,3\n", column="a100", unit="s").times == {1: 3}


@pytest.mark.parametrize(
    "heading",
    [
        *("p99 Latency (ms)", "latencyP95Ms", "99th percentile ms", "99.9% (ms)", "median ms"),
        *("max_ms", "latency_99_ms", "perc99_ms", "Tail latency (ms)", "best ms", "worst ms"),
        *("Maximum latency (ms)", "Minimum (ms)", "med_ms", "lat99_ms", "latency_50_ms"),
        *("time_999_ms", "variance_ms", "load_time_ms", "warmup_ms", "First inference (ms)"),
        *("p99latency_ms", "percentile99_ms", "latency_95pc_ms", "maxlatency_ms", "stderr_ms"),
    ],
)
def test_a_percentile_is_taken_only_when_asked_for(load, heading):
    with pytest.raises(ValidationError, match="choose one with column="):
        load(f"batch,{heading}\n1,2\n")
    assert load(f"batch,{heading}\n1,2\n", column=heading).times == {1: 0.002}


@pytest.mark.parametrize(
    "headings", ["iterations,latency_total_ms", "steps,total_time_s", "n_iter,time_s"]
)
def test_a_time_beside_a_number_of_runs_may_be_that_of_all(load, headings):
    with pytest.raises(ValidationError, match="choose one with column="):
        load(f"batch,{headings}\n1,100,200\n")


def test_the_total_of_many_runs_is_not_taken_for_one(load):
    with pytest.raises(ValidationError, match="choose one with column="):
        load("batch,iterations,total time (ms)\n1,100,200\n")
    with pytest.raises(ValidationError, match="choose one with column="):
        load("batch,iterations,elapsed_s\n1,1000,2\n")
    assert load("batch,runs,total ms,latency ms\n1,100,200,2\n").times == {1: 0.002}
    assert load("batch,total time (ms)\n1,2\n").times == {1: 0.002}


def test_the_summary_of_a_compiler_that_names_no_unit(load):
    text = (
        "network,core_clock,inferences_per_second,batch_size,inference_time,cycles_total\n"
        "kws,500000000.0,5000.0,1,0.0002,100000\n"
    )
    assert load(text, unit="s").times == {1: 0.0002}


def test_draws_follow_the_measured_sequence():
    table = Table({1: 2, 2: 20}, spread={1: [3, 1]}, sequence=[0, 0.2, 0.4, 0.6, 0.8, 1])
    traits = ModelTraits(name="m", min_batches=1, max_batches=2, batch_step=1, costs=None)
    draw = table.prepare(traits, random.Random(0))
    assert "111333111333" in "".join(str(round(draw(1))) for _ in range(18))
    assert sorted(draw(2) for _ in range(6)) == pytest.approx([10, 10, 10, 30, 30, 30])


def test_repeated_rows_give_the_spread(load):
    assert load("batch,s\n1,3\n1,1\n").spread == {1: (1, 3)}


def stored(rows, **changes):
    return json.dumps({"format": "mldev-timing-table", "version": 1, "rows": rows} | changes)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "expected a header"),
        ("batch,ms\n", {}, "found none"),
        ("batch,ms\nbatch,ms\n", {}, "line 2: expected a whole batch size"),
        ("batch,time\n1,2\n", {}, "line 2: expected a unit.*unit="),
        ("batch,ms\n1,2\n", {"unit": "s"}, "contradicts"),
        ("batch,ms\n1,2\n", {"unit": "days"}, "unit: expected one of"),
        ("batch,ms\n1,2\n", {"column": "p99"}, "expected 'p99'"),
        ("batch,p50 ms,p99 ms\n1,2,3\n", {}, "p50 ms.*p99 ms.*column="),
        ("batch,frames/s\n1,200\n", {}, "time of a whole batch"),
        ("batch,imgs_sec\n1,200\n", {}, "time of a whole batch"),
        ("batch,avg copy ms,latency ms\n1,2,3\n", {}, "column="),
        ("batch,copy ms,p99 ms\n1,2,3\n", {}, "column="),
        ("batch,percentile,ms\n1,99,3\n", {}, "column="),
        ("batch,a,b,c,d,e,f,last\n1,2,3,4,5,6,7,8\n", {}, "'last'"),
        *(
            (
                f"batch,{setting},latency\n1,1,2ms\n1,2,9ms\n",
                {"column": "latency"},
                "line 3: .* same",
            )
            for setting in (
                "max_seq_len",
                "threads_per_core",
                "percentile",
                "quantile",
                "timeout_ms",
            )
        ),
        ("batch,ms per image\n1,2\n", {}, "time of a whole batch"),
        ("batch;ms\n1;1,250\n", {}, "line 2: .*this mark may be either, got '1,250'"),
        ("batch;ms\n1;1,5\n2;2.5\n", {}, "line 3: .*with a decimal comma as in other rows"),
        ("batch,ms\n1,2,5\n", {}, "line 2: 3 cells, where the top row has 2"),
        ("batch,ms\n1,2\n2,OOM\n", {}, "line 3: expected a time"),
        ("batch,ms\n1,2\n2,\n", {}, "line 3: expected a time"),
        ("batch,ms\n1,-2\n", {}, "line 2: expected 0 to .* seconds"),
        ("batch,ms\n1,1e18\n", {}, "line 2: expected 0 to .* seconds"),
        ("batch,ms\n1,1e999\n", {}, "line 2: expected a time"),
        ("batch,ms\n1.5,2\n", {}, "line 2: expected a whole batch size"),
        ("batch,ms\n#REF!,2\n", {}, "line 2: expected a whole batch size"),
        ("batch,ms\n0,2\n", {}, "line 2: expected a whole batch size"),
        ("batch,1,2,4\nms,3,4,5\n", {}, "batch sizes down one column"),
        ("card,batch,ms\nT4,1,2\nT4,2,3\nTotal,3,5\n", {}, "line 4: 'Total' sums up other rows"),
        ("size,ms\n1,2\n", {}, "line 2: expected a header"),
        ("model,batch,ms\na,1,2\nb,1,9\n", {}, "line 3: expected the same 'model'"),
        *(("1,2\n".encode(f"utf-{form}"), {}, "as UTF-8") for form in ("16", "16-le", "16-be")),
        pytest.param(b"1,2\n" * (MAX_FILE_BYTES // 4 + 1), {}, "limit of 8 MiB", id="huge"),
        pytest.param('{"a":' * 100_000, {}, "not valid JSON", id="deep"),
        ('{"1": 0.5}', {}, "format: expected"),
        (stored([], version=2), {}, "version: expected 1, got 2"),
        (stored([]), {}, "at least one"),
        (stored([{"batches": 1, "seconds": 1}], sequence=[2]), {}, "sequence: expected shares"),
        (stored([{"batches": 1, "seconds": 1}], host=1), {}, "host: expected a list of seconds"),
        (stored([]), {"unit": "ms"}, "for CSV files"),
        (stored([{"batches": 1, "ms": 1}]), {}, r"rows\[0\]: expected batches, seconds"),
        (stored([{"batches": 1, "seconds": float("nan")}]), {}, r"rows\[0\].seconds"),
        (stored([{"batches": 1, "seconds": 1}] * 2), {}, r"rows\[1\].batches: an earlier"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(load, content, options, message):
    with pytest.raises(ValidationError, match=f"table: .*{message}"):
        load(content, **options)


@pytest.mark.parametrize("sample", SAMPLES, ids=range(len(SAMPLES)))
def test_a_damaged_table_loads_or_is_refused(tmp_path, sample):
    rng, path, outcomes = random.Random(0), tmp_path / "table", set()
    path.write_bytes(sample)
    assert read_or_refuse(path)
    for _ in range(400):
        data = bytearray(sample)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(data))
            patch = rng.choices(sample + b'\0\xff-e9"[]', k=rng.randrange(3))
            data[start : start + rng.randrange(3)] = patch
        path.write_bytes(data)
        outcomes.add(read_or_refuse(path))
    assert outcomes == {True, False}


def test_a_point_that_may_group_thousands_is_refused(tmp_path):
    path = tmp_path / "card.csv"
    path.write_text("batch;time (us)\n1;900\n8;1.200\n")
    with pytest.raises(ValidationError, match=r"line 3: .*may be either, got '1\.200'"):
        Table.load(path)
