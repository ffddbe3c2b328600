import gzip
import json
import re

import numpy as np
import pytest

from mldev import ValidationError, harness
from mldev.cli import invoke
from mldev.files import tables
from mldev.harness import ArrivalFile
from mldev.harness.scenario import fields
from mldev.timing import Linear
from support.scenarios import write


def replay(folder, text, **options):
    return ArrivalFile(write(folder, text, "log.csv"), **options).read()


def read(folder, text, **options):
    return replay(folder, text, **options).times.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0\n0.25\n1.5\n",
        "11.5\n10\n10.25",
        "\ufeffTime\r\n0\r\n\r\n.25\r\n15e-1\r\n\r\n",
        "Requests of 17 May\nexported,2024\n\nid,Timestamp,path\n1,0,/a\n2,0.25,/b\n,,\n3,1.5,/c\n",
        "# a comment\nid;arrival time;user\n1;0;a\n2;0.25;b\n3;1.5;c\n",
        "id;time\n1;0\n2;0,25\n3;1,5\n",
        'room,ts\n#general,0\nann,0.25\n# bob,1\n#note\n"#on-call",1.5\n',
        "2024-05-17 02:00:00-05:00\n2024-05-17 01:00:00.25-06:00\n2024-05-17 02:00:01.5-05:00\n",
        "user\tts\na\t1715938200.000000001\nb\t1715938200.250000001\nc\t1715938201.500000001\n",
        "timeMs,size\n1715938200000,4\n1715938200250,4\n1715938201500,4\n",
        "offset (\N{MICRO SIGN}s)\n0\n250000\n1500000\n",
        "2024-05-17T23:59:59Z\n2024-05-17 23:59:59.250+00:00\n2024-05-18T02:00:00.5+02:00\n",
        "a,2024-05-17 09:30:00,7\nb,2024-05-17 09:30:00.25,8\nc,2024-05-17 09:30:01.5,9\n",
        '"2024-05-17 09:30:00,000"\n"2024-05-17 09:30:00,250"\n"2024-05-17 09:30:01,500"\n',
        "ts,agent\n0,Mozilla (X11; Linux)\n0.25,Mozilla (X11; Linux)\n1.5,curl\n",
        'agent,ts\n"a; b",0\n"a; b",0.25\n"a | b",1.5\n',
        "user;ts\nDoe, J;0\nDoe, J;0,25\nDoe, J;1,5\n",
        'ts,code\n0,"a;\nb;\nc;"\n0.25,"""x"";\ny | z;\nw;"\n1.5,"d;\ne;"\n',
        pytest.param('ts,code\n0,a\n0.25,b\n1.5,"' + "c;\n" * 300 + '"', id="long cell"),
        'The 5" card\nid;ts\n1;0\n2;0,25\n3;1,5\n',
        "# time_ms\n0\n250\n1500\n",
        "# time\nsent,user\n20240517T093000,a\n20240517T093000.25,b\n20240517T093001.5,c",
        "# size,time [millisec]\n4,0\n4,250\n4,1500\n",
        "at,request_time\n2024-05-17T09:30:00,3\n2024-05-17T09:30:00.25,1\n20240517T093001.5,2\n",
        "time,response time\n0,3\n0.25,1\n1.5,2\n",
        "Measured 17 May 10:30\n0\n0.25\n1.5\n",
        "Run 2024-05-17 10:30\n0\n0.25\n1.5\n",
        "17 May 2024 09:30 to 10:30\n0\n0.25\n1.5\n",
        pytest.param("# a, b\n" * 300 + "id;ts\n1;0\n2;0,25\n3;1,5", id="long comment"),
        '"May 17, 2024 @ 09:30:00.000"\n"May 17, 2024 @ 09:30:00.250"\n"May 17, 2024 @ 9:30:01.5"',
        "2024-05-17 09:30:00 +0000 UTC\n2024-05-17 09:30:00.250000001 +0000 UTC\n"
        "2024-05-17 11:30:01.5 +0200 CEST\n",
        "2024-05-17 10:00:00+01\n2024-05-17 9:00:00.25z\n2024-05-17 9:00:01.5\u202fam UTC\n",
        "# time\n1.715938200000000000e+09\n1715938200250e-3\n17159382.015E2\n",
        "time_ms\n-250\n-0\n+1250\n",
        "offset_ms,\n0,\n250,\n1500,\n",
        "time,size\nms,bytes\n0,1\ntime,size\n250,1\n1500,1\n",
        "id;time (us)\n1;0,0\n2;250.000,0\n3;1\xa0500\xa0000\n",
        'ts,text\n0,"two\nlines"\n0.25,5" disk\n1.5,x\n',
        '{"ts": 1715938200.000000001}\n\n{"a": [1], "ts": 1715938200.250000001}\n'
        '{"ts": "1715938201.500000001"}',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == [0, 0.25, 1.5]


@pytest.mark.parametrize("block", [1, 7, 40, 1000])
def test_rows_and_their_lines_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(tables, "_BLOCK", block)
    notes = ["a", '"b\n7.5,c\n"', "d\n\n# e\n,", "f\nts,note"]
    text = "Title\n\nts,note\n" + "".join(f"{n * n}.5,{notes[n % 4]}\n" for n in range(30))
    assert read(tmp_path, text) == [n * n for n in range(30)]
    last = len(text.splitlines()) + 1
    with pytest.raises(ValidationError, match=f"line {last}: expected a number"):
        read(tmp_path, text + "soon,g\n")
    with pytest.raises(ValidationError, match="check the quotes"):
        read(tmp_path, text + '900.5,"g\n901.5,h\n')


def test_a_heading_is_found_in_any_case(tmp_path):
    text = "SENTAT,inputtokens\n0.5,7\n1,8\n"
    log = replay(tmp_path, text, column="SentAt", length_column="InputTokens")
    assert log == harness.Replay([0, 0.5], lengths=[7, 8])


def test_options(tmp_path):
    table = "sent,done\n2,5.5\n3,9.5\n"
    assert read(tmp_path, table, column="Done") == read(tmp_path, table, column=2) == [0, 4]
    assert read(tmp_path, table, column=1, unit="ms", origin=0) == [0.002, 0.003]
    assert read(tmp_path, "Time (days)\n1\n1.5\n") == [0, 43_200]
    assert read(tmp_path, "Time (min)\n1\n1.5\n") == [0, 30]
    assert read(tmp_path, "2024-05-17T09:30:02\n", origin="2024-05-17T09:30:00") == [2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time\n1\nsoon\n2\n", "line 3: expected a number such as 1.25, or a date and time"),
        ("time\nsoon\n1\n2\n", "line 2: expected a number"),
        ("time\nwhen\n2024-05-17 09:30\n", "line 2: expected a number"),
        ("time\n1\nnan\n", "line 3: expected a number"),
        ("id,time\n1,1\n2,\n", "line 3: expected a number"),
        ("Date,Time\n2024-05-17,09:30:03\n", "date before the time of day, in the same cell"),
        ("time_ms\n1.71594E+12\n1.71594E+12\n", "have lost their last digits"),
        ("time\n09:30:03\n", "line 2: expected a whole date"),
        ("May 17 09:30:03\n", "line 1: expected a whole date"),
        ("17/05/2024 09:30\n05/18/2024 09:30\n", "line 2: expected a whole date, with one order"),
        ("01/02/2024 09:30\n02/02/2024 09:30\n", "set date_order to 'dmy' or 'mdy'"),
        ("01.02.2024 09:30\n02.02.2024 09:30\n", "set date_order to 'dmy' or 'mdy'"),
        ("24/05/17 09:30\n24/05/18 09:30\n", "set date_order to 'dmy' or 'ymd'"),
        ("24.05.17 09:30\n24.05.18 09:30\n", "set date_order to 'dmy' or 'ymd'"),
        ("17 May 2024 09:30\n17 May 2026 09:30\n", "line 2: expected a time within 366 days"),
        ("17 May 2024 13:30 PM\n", "line 1: expected a number such as 1.25, or a date"),
        ("31.3.2024 1:59 CET\n31.3.2024 3:00 CEST\n", "line 2: expected a time with CET, like the"),
        ("time\n0\n40\n", "the times are all whole, so they may not be seconds; set unit"),
        ("time\n0.0\n40.0\n", "the times are all whole"),
        ("time\n45429.39\n45430.1\n", "the times look like a spreadsheet's days"),
        ("time,Requests\n0.5,3\n", "'Requests' looks like a count of requests; set count_column"),
        ('ts,text\n0.5,"a\n1,b\n2,c\n', "line 2 or later: unexpected end of data"),
        ('ts,text\n0.5,"a\nb"\nsoon,c\n', "line 4: expected a number"),
        ('{"ts": 0.5}\n{"ts": 1', "line 2: expected one JSON object"),
        ('{"ts": 0.5}\n{"ts": null}', "line 2: expected a number"),
        ('{"ts": 0.5}\n{"ts": 1}, {"ts": 2}', "line 2: expected one JSON object"),
        ('{"ts": 0.5}\n{"ts": 1\n"a": 2}', "line 2: expected one JSON object"),
        ('{"ts": 0.5}\n7', "line 2: expected one JSON object"),
        pytest.param('{"ts": 0.5}\n\n' * 5000 + "{", "line 10001: expected one JSON", id="late"),
        pytest.param('{"ts": 0.5}' + "\n" * 9000 + "{}", "line 9001: expected a number", id="gap"),
        pytest.param('{"ts": 0.5}\n{"a":' + "[" * 10**5, "line 2: expected one JSON", id="deep"),
        ('Listening\n{"ts": 0.5}\n{"ts": 1.5}', "line 1: expected one JSON object a line"),
        ("date,time\n2024-05-17,09:30:01", "in the same cell, got '09:30:01'"),
        ('[{"ts": 0.5}]', "line 1: expected one JSON object"),
        pytest.param("ts" + ",a" * 5000 + "\n0.5", "above the limit of 4,096", id="wide"),
        ("0.5\n1e999999\n", "line 2: expected a number"),
        ("time\n2024-13-01T00:00\n", "line 2: expected a whole date"),
        ("2024-05-17T09:30Z\n2024-05-17T09:31\n", "line 2: expected a time with a UTC offset"),
        ("2024-05-17T09:30\n2024-05-1T09:31\n", "line 2: expected a whole date in ISO form"),
        ("20240517T093000\n20240517T09301\n", "line 2: expected a number"),
        *(
            (f"2024-05-17 09:30Z\n2024-05-17 {clock}\n", "line 2: expected a number")
            for clock in ("24:00Z", "09:60Z", "09:30:60Z", "09:30+24:00", "09:30+01:60", "0:30 AM")
        ),
        ("1\n2024-05-17T09:31\n", "line 2: expected a number"),
        ("time\n0,5\n1,5\n", "line 2: 2 cells, where the top row has 1"),
        ("0\n0,5\n1,5\n", "line 2: 2 cells"),
        ("0,5\n1,5\n", "line 1: cannot tell which"),
        ("id;time\n1;1,5\n2;1.25\n", "with a decimal comma as in other rows, got '1.25'"),
        ('time\n"1,200"\n', "line 2: expected a decimal point and no thousands separator"),
        ("2024-05-17 09:30:00,250\n2024-05-17 09:30:01,500\n", "line 1: '250' may start with"),
        ("a,b\n1,2\n", "line 2: cannot tell which of ['a', 'b'] is the arrival time; set column"),
        ("id,response time\n1,2\n", "line 2: cannot tell which"),
        ("1715938200000\n", "the times are too large for epoch seconds"),
        ("0\n1715938200\n", "line 2: expected a time within 366 days"),
        ("time\n", "found none"),
        ("time\ntime\n", "line 2: expected a number"),
        ("interval_us\n100\n", "'interval_us' looks like gaps between arrivals"),
        ("", "found none"),
        ("latency_ms\n5\n7\n", "'latency_ms' looks like how long requests took"),
        ("created_at,time_ms\n2024-05-17T09:30:00,12\n", "line 2: cannot tell which"),
        ("status,request_time\n200,0.012\n", "line 2: cannot tell which"),
        ("time,text\n2024-05-17 09:30:00,250 INFO\n", "line 2: '250 INFO' may start with"),
    ],
)
def test_a_doubtful_file_is_refused_by_line(tmp_path, text, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        read(tmp_path, text)


@pytest.mark.parametrize("header", ["", "Requests\n", "time tokens\n", "time ms\n", "# t n\n"])
@pytest.mark.parametrize(
    "rows", ["5 100\n6 200", "5 100.5\n6 200.5", "5\n" * 5000 + "6 200"], ids=len
)
@pytest.mark.parametrize("column", [None, 1])
def test_cells_with_spaces_between_them_are_not_one_number(tmp_path, header, rows, column):
    with pytest.raises(ValidationError, match=r"commas between cells, and no space in a number"):
        read(tmp_path, header + rows, unit="ms", column=column)


def test_a_space_that_cannot_part_cells_sets_off_thousands(tmp_path):
    assert read(tmp_path, "5\N{NO-BREAK SPACE}100\n6\N{NO-BREAK SPACE}200", unit="s") == [0, 1100]


@pytest.mark.parametrize(
    "row",
    [
        "2024-05-17 09:3{}:00 1200",
        "2024-05-17 09:3{}:00 2000",
        "17/05/2024 09:3{} 1950",
        "May 17 09:3{}:00 1200",
        "   12 17/May/2024:09:3{}",
    ],
)
def test_a_count_beside_a_date_is_no_part_of_it(tmp_path, row):
    with pytest.raises(ValidationError, match=r"line 1: expected (a whole date|a number|commas)"):
        read(tmp_path, "\n".join(map(row.format, range(3))))


def test_a_time_that_only_later_objects_have_is_missed_by_line(tmp_path):
    with pytest.raises(ValidationError, match="line 1: expected a number"):
        read(tmp_path, '{"a": 1}\n' * 60 + '{"ts": 0.5}', column="ts")


def test_a_nested_key_is_named_by_its_path(tmp_path):
    rows = [
        {"ts": 1715938200 + 60 * n, "req": {"model": model, "usage": {"n": 5 + n}}}
        for n, model in enumerate("aba")
    ]
    text = "\n".join(map(json.dumps, rows))
    kept = replay(tmp_path, text, length_column="req.usage.n", where={"req.model": "a"})
    assert (kept.times.tolist(), kept.lengths.tolist()) == ([0, 120], [5, 7])
    with pytest.raises(ValidationError, match=r"'req\.usage\.n' may be a count"):
        read(tmp_path, text)
    deep = '{"ts": 0.5, "a": ' + '{"": ' * 500 + "1" + "}" * 501
    assert read(tmp_path, deep) == [0]


def test_a_date_may_be_digits_alone(tmp_path):
    text = "time\n20240531235959\n20240601000000\n20240601000100\n"
    assert read(tmp_path, text) == [0, 1, 61]
    assert read(tmp_path, text, origin=20240531235958) == [1, 2, 62]
    assert read(tmp_path, text, unit="ns")[1] == pytest.approx(0.069764041)


def test_an_unknown_column_and_a_late_origin(tmp_path):
    with pytest.raises(ValidationError, match="no heading 'snt'; did you mean 'sent'"):
        read(tmp_path, "sent,done\n2,5\n", column="snt")
    with pytest.raises(ValidationError, match="origin: expected a time before the earliest"):
        read(tmp_path, "2.5\n", origin=3)


def test_too_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(fields, "MAX_ARRIVALS", 100)
    with pytest.raises(ValidationError, match="above the limit of 100 rows"):
        read(tmp_path, "1\n" * 1000)


@pytest.mark.parametrize(
    "form",
    [
        "%Y/%m/%d %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y %H:%M:%S",
        "%d.%m.%Y %H:%M:%S",
        "%d-%b-%Y %H:%M:%S",
        '"%B %d, %Y %I:%M:%S %p"',
        '"%a, %d %b %Y %H:%M:%S GMT"',
        "[%d/%b/%Y:%H:%M:%S +0200]",
        "%a %b %d %H:%M:%S %Y",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%dT%H:%M:%S.%f+01:00",
    ],
)
def test_a_file_has_one_order_of_day_and_month(tmp_path, form):
    """The first 12 days could be read either way, and many rows pass before the 13th."""
    seconds = np.arange(0, 35 * 86_400, 211)
    moments = (np.datetime64("2024-02-01T00:00:00") + seconds.astype("timedelta64[s]")).tolist()
    assert read(tmp_path, "\n".join(m.strftime(form) for m in moments)) == seconds.tolist()


def test_dates_that_could_be_read_two_ways(tmp_path):
    text = "01/02/2024 23:59\n02/02/2024 0:00\n"
    assert read(tmp_path, text, date_order="dmy") == [0, 60]
    assert read(tmp_path, text, date_order="mdy") == [0, 30 * 86_400 + 60]
    assert read(tmp_path, text, date_order="dmy", origin="2024-02-01T23:00") == [3540, 3600]
    # Within one day the order makes no difference.
    assert read(tmp_path, "01/02/2024 9:30\n01/02/2024 9:31\n") == [0, 60]


@pytest.mark.parametrize(
    "heading", ["doc_count", "SampleCount", "Count of records", "cnt", "req/s", "req_sec", "rate"]
)
def test_counts_as_metrics_systems_head_them_need_their_key(tmp_path, heading):
    text = f"time_s,{heading}\n0,3\n1,4\n"
    with pytest.raises(ValidationError, match="set count_column"):
        read(tmp_path, text)
    assert len(read(tmp_path, text, count_column=heading, count_per=1)) == 7


@pytest.mark.parametrize(
    "text",
    [
        "time,served\n2024-05-17 09:30,1200\n2024-05-17 09:31,1350",
        "time_min,n_req\n0,7\n1,9\n6,2\n18,40\n21,3",
        "time_min,served\n0,1.20 K\n1,1.35 K",
        "time_s,Anfragen\n0,100\n1,100\n2,100",
        "time,load\n0.002,12.5\n15.001,13.25\n30.004,9\n45,11\n90.003,8",
        "time_s,pod,y\n0,a,5\n10,a,6\n20,a,4\n30,a,9\n0,b,7\n20,b,3\n30,b,1",
        "2024-05-17T09:30:00,12\n2024-05-17T09:30:05,40\n2024-05-17T09:30:10,7",
        '{"ts": 1715938200, "served": 3}\n{"ts": 1715938260, "served": 8}',
    ],
)
def test_a_number_for_each_period_needs_its_key_under_any_heading(tmp_path, text):
    with pytest.raises(ValidationError, match=r"evenly spaced .*, so .* set count_column"):
        read(tmp_path, text)
    assert len(read(tmp_path, text, count_column=False)) >= text.count("\n")


@pytest.mark.parametrize("early", ["", "1", "n/a", "{}"], ids=["empty", "one", "text", "index"])
@pytest.mark.parametrize("rows", [60, 5000])
def test_counts_are_seen_however_late_they_start(tmp_path, early, rows):
    text = "\n".join(["time_min,served", *(f"{n},{early.format(n)}" for n in range(rows))])
    assert len(read(tmp_path, text)) == rows
    with pytest.raises(ValidationError, match="'served' may be a count of requests; set count_c"):
        read(tmp_path, f"{text}\n{rows},12000")


@pytest.mark.parametrize("key", ["count", "served"])
def test_a_key_that_only_later_objects_have_is_a_heading(tmp_path, key):
    rows = [{"time_min": n} | ({key: 7} if n >= 5000 else {}) for n in range(5003)]
    text = "\n".join(map(json.dumps, rows))
    with pytest.raises(ValidationError, match=f"'{key}' .* a count of requests; set count_column"):
        read(tmp_path, text)
    with pytest.raises(ValidationError, match="line 1: expected a count"):
        read(tmp_path, text, count_column=key)
    assert len(read(tmp_path, text, count_column=key, where={key: 7})) == 21


@pytest.mark.parametrize("rate", [0.05, 0.3, 1, 3, 100])
@pytest.mark.parametrize("digits", [0, 3])
def test_a_log_of_requests_is_not_taken_for_counts(tmp_path, rate, digits):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        times = rng.exponential(1 / rate, 40 + round(20 * rate)).cumsum()
        rows = [f"{time:.{digits}f},200,{rng.integers(900)}" for time in times]
        assert len(read(tmp_path, "\n".join(["time_s,status,tokens", *rows]))) == times.size


def test_evenly_spaced_requests_load_if_nothing_could_count_them(tmp_path):
    text = "id,time_s,path,latency_ms,tokens\n1,0,/a,12,7\n2,1,/b,15,8\n3,2,/a,11,9"
    assert read(tmp_path, text, length_column="tokens") == [0, 1, 2]
    assert read(tmp_path, "time_ms,bytes\n0,911\n40,870\n80,902") == [0, 0.04, 0.08]


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        *((heading, "200") for heading in ("status", "responseCode", "request_id", "elapsed")),
        ("client", "10.0.0.7"),
        ("day", "17.05.2024"),
    ],
)
def test_labels_beside_evenly_spaced_requests_are_no_counts(tmp_path, heading, cell):
    assert read(tmp_path, f"time_s,{heading}\n0,{cell}\n1,{cell}\n2,{cell}") == [0, 1, 2]


def test_a_counter_may_be_in_the_billions(tmp_path):
    text = "time_min,served\n0,5000000000\n1,5000000007\n2,5000000010"
    assert len(read(tmp_path, text, count_column=2, running_total=True)) == 10


def test_counters_that_were_scraped_in_turn_are_not_read_as_one(tmp_path):
    rows = [f"{30 * n},{'ab'[n % 2]},{(5000, 900)[n % 2] + 10 * n}" for n in range(20)]
    text = "\n".join(["time_s,pod,http_requests_total", *rows])
    with pytest.raises(ValidationError, match="named like a counter; set running_total"):
        read(tmp_path, text, count_column=3)
    with pytest.raises(ValidationError, match=r"falls 10 times, .* keep one series with where"):
        read(tmp_path, text, count_column=3, running_total=True)
    assert len(read(tmp_path, text, count_column=3, running_total=True, where={"pod": "a"})) == 180


def test_a_running_total_is_not_taken_for_counts(tmp_path):
    rows = [f"{minute},{total}" for minute, total in enumerate([500, 510, 530, 530, 560, 600])]
    text = "\n".join(["time_min,served", *rows])
    with pytest.raises(ValidationError, match="'served' keeps rising; set running_total"):
        read(tmp_path, text, count_column="served")
    assert len(read(tmp_path, text, count_column="served", running_total=False)) == 3230
    # The server restarts before the last row, which comes first.
    text = "\n".join(["time_min,served", "6,7", *rows])
    times = replay(tmp_path, text, count_column="served", running_total=True).times
    assert np.bincount(times.astype(int) // 60).tolist() == [10, 20, 0, 30, 40, 7]
    with pytest.raises(ValidationError, match="keep one series with where"):
        read(tmp_path, f"{text}\n6,9", count_column="served", running_total=True)


@pytest.mark.parametrize("order", [1, -1])
def test_the_hour_that_summer_time_repeats_is_not_doubled(tmp_path, order):
    clock = [f"{hour}:{minute:02}" for hour in ("01", "02", "02", "03") for minute in range(60)]
    rows = [f"2024-10-27 {time}:00" for time in clock]
    with pytest.raises(ValidationError, match="end of summer time"):
        read(tmp_path, "\n".join(rows[::order]))
    assert len(read(tmp_path, "\n".join(sorted(rows)))) == 240
    assert len(read(tmp_path, "\n".join(rows[60:180]))) == 120  # Two servers' logs of one hour.
    exact = [row + ("+02:00" if index < 120 else "+01:00") for index, row in enumerate(rows)]
    assert read(tmp_path, "\n".join(exact[::order])) == list(range(0, 240 * 60, 60))


@pytest.mark.parametrize("form", ["2024-10-27 {}:{}", "27.10.2024 {}:{}"])
def test_summer_time_is_seen_in_rows_that_are_far_apart(tmp_path, form):
    rows = [form.format(hour, at) for hour in ("01", "02", "02", "03") for at in ("15", "45")]
    with pytest.raises(ValidationError, match="end of summer time"):
        read(tmp_path, "\n".join(rows))


def test_summer_time_is_seen_in_hourly_counts(tmp_path):
    rows = [f"2024-10-27 {hour:02}:00,5" for hour in (0, 1, 2, 2, 3, 4)]
    with pytest.raises(ValidationError, match="end of summer time"):
        read(tmp_path, "\n".join(["time,n", *rows]), count_column="n")
    assert len(read(tmp_path, "\n".join(["time,n", *rows[:3], *rows[4:]]), count_column="n")) == 25


@pytest.mark.parametrize("order", [1, -1])
def test_a_clock_of_twelve_hours_needs_its_am_and_pm(tmp_path, order):
    rows = [f"2024-05-17 {hour:02}:{at}:07" for hour in (11, 12, 1, 2) for at in (10, 31, 50)]
    with pytest.raises(ValidationError, match="no AM or PM"):
        read(tmp_path, "\n".join(rows[::order]))
    assert len(read(tmp_path, "\n".join(sorted(rows)))) == 12
    assert len(read(tmp_path, "\n".join([*rows, "2024-05-17 13:00:00"]))) == 13


def test_counters_that_are_read_in_turn_are_not_taken_for_counts(tmp_path):
    rows = [f"{second},{900 * (second % 3) + second}" for second in range(60)]
    with pytest.raises(ValidationError, match="keeps rising"):
        read(tmp_path, "\n".join(["time_s,served", *rows]), count_column="served")


@pytest.mark.parametrize("clock", ["09:00 10:55 10:05 11:00", "01:00 03:20 02:25 04:00"])
def test_a_row_out_of_order_is_not_taken_for_summer_time(tmp_path, clock):
    assert len(read(tmp_path, "\n".join(f"2024-10-27 {time}" for time in clock.split()))) == 4


@pytest.mark.parametrize(
    ("heading", "seconds"),
    [
        *((heading, 1) for heading in ("rps", "TPS", "inferences/s", "reqs_sec", "requests_s")),
        *((heading, 60) for heading in ("RPM", "Requests per minute", "rate (1/min)")),
        ("calls/hour", 3600),
        ("sum(rate(http_total[5m]))", 1),
        ("increase(x[5m])", 300),
        ("sum by (pod) (increase(x{path='/a'}[30s]))", 30),
    ],
)
def test_a_rate_or_a_window_is_scaled_to_the_period(tmp_path, heading, seconds):
    text = f"time_s,{heading}\n0,{3 * seconds}\n60,{4 * seconds}\n"
    times = replay(tmp_path, text, count_column=2).times
    assert np.bincount(times.astype(int) // 60).tolist() == [180, 240]


@pytest.mark.parametrize(
    "heading",
    ["rate", "throughput", "rate(x[5m]) * 60", "count_over_time(x[5m])", "hits_5min", "rps_avg"],
)
def test_what_may_be_a_rate_needs_the_time_that_it_counts_for(tmp_path, heading):
    text = f"time_s,{heading}\n0,30\n60,40\n"
    with pytest.raises(ValidationError, match="may be a rate; set count_per"):
        read(tmp_path, text, count_column=2)
    assert len(read(tmp_path, text, count_column=2, count_per=300)) == 14


@pytest.mark.parametrize(
    ("heading", "options", "total"),
    [("increase(x[1m])", {}, 125), ("rate(x[1m])", {}, 7500), ("Value", {"count_per": 60}, 125)],
)
@pytest.mark.parametrize("row", ["{},1.250", "{};1,25"])
def test_fractions_of_counts_add_up(tmp_path, heading, options, total, row):
    text = "\n".join([f"time_min{row[2]}{heading}", *map(row.format, range(100))])
    assert len(read(tmp_path, text, count_column=2, **options)) == total


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("time_s;n\n0;1.000\n1;12", "length_column"),
        ("time_s,n\n0,2.000\n1,1.000", "length_column"),
        ("time_s,n\n0,1.000\n1,12", "count_column"),
        ("time_s;rpm\n0;1.200\n60;1.350", "count_column"),
    ],
)
def test_a_point_may_set_off_the_thousands_of_a_length_or_count(tmp_path, text, key):
    with pytest.raises(ValidationError, match=r"line 2: .*this mark may be either"):
        read(tmp_path, text, **{key: 2})


@pytest.mark.parametrize(
    "heading",
    ["us-east-1", "us", "ms-marco-MiniLM", "yolov8-s", "/api/index", "/status", "qr-code"],
)
def test_a_series_may_have_any_name(tmp_path, heading):
    text = f"time_min,{heading}\n0,30\n1,40\n2,50"
    with pytest.raises(ValidationError, match="set count_column"):
        read(tmp_path, text)
    assert len(read(tmp_path, text, count_column=heading)) == 120


def test_series_that_are_scraped_seconds_apart(tmp_path):
    rows = (f"{60 * n + 2 * pod},{pod},600" for n in range(10) for pod in range(3))
    text = "\n".join(["time_s,pod,served", *rows])
    with pytest.raises(ValidationError, match="set count_column"):
        read(tmp_path, text)
    with pytest.raises(ValidationError, match="2 to 56 s apart; set period"):
        read(tmp_path, text, count_column=3)
    for options, rate in ({"period": 60}, 30), ({"where": {"pod": 1}}, 10):
        times = replay(tmp_path, text, count_column=3, **options).times
        assert np.bincount(times.astype(int) // 10)[1:60] == pytest.approx([10 * rate] * 59, 0.35)


def test_rates_that_are_sampled_in_turn_are_added_up(tmp_path):
    rows = (f"{60 * n + 20 * pod},{pod},5" for n in range(10) for pod in range(3))
    text = "\n".join(["time_s,pod,rps", *rows])
    with pytest.raises(ValidationError, match="'pod' may name 3 series"):
        read(tmp_path, text, count_column="rps")
    assert len(read(tmp_path, text, count_column="rps", period=60)) == 3 * 5 * 600
    assert len(read(tmp_path, text, count_column="rps", where={"pod": 1})) == 5 * 600


@pytest.mark.parametrize(
    ("heading", "cells", "options", "message"),
    [
        ("api", ["90.5 req/s"] * 9, {}, "set count_column"),
        ("api", ["90.5 req/s"] * 9, {"count_column": 2}, "with no unit"),
        ("requests per 10 s", [5] * 9, {"count_column": 2}, "set count_per"),
        ("n", range(9), {"count_column": 2, "count_per": 60}, "set running_total"),
        ("n", [900, 910, 920, 500, 510], {"count_column": 2, "running_total": True}, "far above"),
    ],
)
def test_metrics_that_would_be_misread(tmp_path, heading, cells, options, message):
    rows = (f"{minute},{cell}" for minute, cell in enumerate(cells))
    with pytest.raises(ValidationError, match=message):
        read(tmp_path, "\n".join([f"time_min,{heading}", *rows]), **options)


def test_the_unit_in_a_heading_must_fit_an_epoch_time(tmp_path):
    text = "msec\n1715938200.250\n1715938201.750"
    with pytest.raises(ValidationError, match="'msec' has epoch times in s; set unit"):
        read(tmp_path, text)
    assert read(tmp_path, text, unit="s") == [0, 1.5]
    assert read(tmp_path, text, unit="ms") == [0, 0.0015]
    with pytest.raises(ValidationError, match="has epoch times in ms; set unit"):
        read(tmp_path, "time_s\n1715938200250\n1715938201750")


@pytest.mark.parametrize("digits", ["", ".5", "000", "000000000"])
def test_a_number_called_time_beside_epoch_times_may_be_a_latency(tmp_path, digits):
    rows = f"\n1715938200{digits},12\n1715938207{digits},19"
    with pytest.raises(ValidationError, match="set column"):
        read(tmp_path, "received_at,time_ms" + rows)
    assert read(tmp_path, "request_id,time_ms" + rows) == [0, 0.007]


@pytest.mark.parametrize(
    ("form", "tick"), [("09:3{}:00", 60), ("09:3{}:00.000", 60), ("0{}:00:00", 3600)]
)
def test_zeros_that_pad_minutes_or_hours_make_no_bursts(tmp_path, form, tick):
    rows = [f"2024-05-17 {form.format(n)}" for n in range(5) for _ in range(400)]
    times = replay(tmp_path, "\n".join(rows)).times
    assert np.median(times % tick) == pytest.approx(tick / 2, rel=0.1)


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize("blank", ["", "-", "null"])
def test_a_row_that_is_dropped_needs_no_time(tmp_path, monkeypatch, block, blank):
    monkeypatch.setattr(tables, "_BLOCK", block)
    text = f"time,kind\n{blank},note\n2024-05-17 09:30:00,b\n{blank},note\n2024-05-17 09:30:02,a"
    assert read(tmp_path, text, where={"kind": "a"}) == [2]
    with pytest.raises(ValidationError, match="line 2: expected a number"):
        read(tmp_path, text, where={"kind": "note"})


def test_an_access_log_is_refused_as_such(tmp_path):
    row = '10.0.0.7 - - [17/May/2024:09:30:03 +0200] "GET / HTTP/1.1" 200 612 "-" "A (X11; Linux)"'
    with pytest.raises(ValidationError, match="access log has spaces between its cells"):
        read(tmp_path, f"{row}\n{row}\n")


def test_a_message_lists_every_column(tmp_path):
    with pytest.raises(ValidationError, match=r"'g', 'sent'\] is the arrival time"):
        read(tmp_path, "a,b,c,e,f,g,sent\n1,2,3,4,5,6,7")


@pytest.mark.parametrize("key", ["period", "count_per"])
def test_keys_that_would_be_ignored_are_refused(key):
    with pytest.raises(ValidationError, match=f"{key}: set count_column"):
        ArrivalFile("log.csv", **{key: 60})
    with pytest.raises(ValidationError, match="a counter has no"):
        ArrivalFile("log.csv", count_column=2, running_total=True, **{key: 60})


def test_whole_numbers_need_a_unit_unless_they_are_epoch_seconds(tmp_path):
    assert (
        read(tmp_path, "0\n40\n", unit="s") == read(tmp_path, "1715938200\n1715938240") == [0, 40]
    )
    assert read(tmp_path, "45429.25\n45429.5\n", unit="d") == [0, 21_600]


@pytest.mark.parametrize(
    ("heading", "first", "second", "tick"),
    [
        ("time_s", "7", "8", 1),
        ("time_ms", "7", "8", 1e-3),
        ("time", "7.5", "7.51", 0.01),
        ("time", "2024-05-17T09:30", "2024-05-17T09:31", 60),
        ("time", "2024-05-17T09:30:00+02:00", "2024-05-17T09:30:01+02:00", 1),
        ("time", "2024-05-17T09:30:00", "2024-05-17T09:30:00.001", 1e-3),
        ("time", "5/17/2024 9:30", "5/17/2024 9:31", 60),
    ],
)
def test_shared_stamps_are_scattered_over_the_last_digit(tmp_path, heading, first, second, tick):
    rows = [f"{second},5000", *(f"{first},{index}" for index in range(5000))]
    text = "\n".join([f"{heading},size", *rows])
    found = replay(tmp_path, text, length_column="size")
    assert found.lengths.tolist() == list(range(5001))
    assert found.times[-1] == tick
    quartiles = np.quantile(found.times[:-1] / tick, [0, 0.25, 0.5, 0.75, 1])
    assert quartiles == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.03)
    assert (found.log.rows, found.log.scattered) == (5001, 5000)
    assert found == replay(tmp_path, text, length_column=2)
    assert read(tmp_path, text, scatter=False) == [0] * 5000 + [tick]


@pytest.mark.parametrize(
    ("heading", "form", "is_padded"),
    [
        ("time", "2024-05-17 09:30:{:02}.000", True),
        ("time_ms", "17159382{:02}000", True),
        ("time", "17159382{:02}.000000", True),
        ("time", "{}.000", False),
    ],
)
def test_zeros_that_pad_a_clocks_seconds_make_no_bursts(tmp_path, heading, form, is_padded):
    rows = [form.format(second) for second in range(20) for _ in range(100)]
    times = np.array(
        read(tmp_path, "\n".join([heading, *rows]), unit=None if "_" in heading else "s")
    )
    assert np.median(times % 1) == pytest.approx(0.5 * is_padded, abs=0.05)


@pytest.mark.parametrize(
    ("minutes", "period", "lasts"),
    [
        ([0, 1, 2, 3, 4, 50, 51], 60, 1),
        ([0, 1, 2, 3, 4, 50], 60, 1),
        ([0, 1, 2, 3, *range(4, 100, 5)], 60, 1),
        ([0, 2, 5, 9, 14, 21], 0, 7),
        ([*range(0, 480, 60), *range(480, 600)], 0, 60),
    ],
    ids=["gap", "gap at the end", "equal gaps", "irregular", "hours and then minutes"],
)
def test_uneven_rows_of_counts_need_their_period(tmp_path, minutes, period, lasts):
    rows = (f"{minute},{5000 * (row == 4)}" for row, minute in enumerate(minutes))
    text = "\n".join(["time_min,count", *rows])
    with pytest.raises(ValidationError, match="s apart; set period"):
        read(tmp_path, text, count_column="count")
    times = read(tmp_path, text, count_column="count", period=period)
    assert np.ptp(times) == pytest.approx(60 * lasts, rel=0.01)


def test_the_rise_of_a_counter_covers_missing_rows(tmp_path):
    text = "time_min,n\n0,0\n1,0\n47,5000.0\n48,5000.25"
    times = read(tmp_path, text, count_column="n", running_total=True)
    assert (len(times), np.ptp(times)) == (5000, pytest.approx(46 * 60, rel=0.01))


def test_settings_reach_the_period_of_a_log(tmp_path):
    write(tmp_path, "time_s,value\n0,0.5\n", "log.csv")
    path = write(
        tmp_path,
        """models = [{ name = "m", timing = { kind = "linear" } }]
        streams = [{ model = "m", arrivals = { kind = "replay", path = "log.csv" } }]""",
    )
    settings = {"count_column": "value", "period": 60, "count_per": 1}
    assert harness.read_scenario(path, settings=settings).streams[0].arrivals.times.size == 30


def test_a_log_needs_lengths_if_they_take_time(tmp_path):
    def scenario(arrivals, **options):
        model = harness.ModelSpec(name="m", timing=Linear(0, per_unit=1e-4))
        stream = harness.Stream(model="m", arrivals=arrivals, **options)
        return harness.Scenario(models=[model], streams=[stream])

    text = "time,tokens\n0.5,400\n1.75,900"
    with pytest.raises(ValidationError, match=r"streams\[0\]: .*set length_column"):
        scenario(replay(tmp_path, text))
    sized = (
        scenario(replay(tmp_path, text), length=900),
        scenario(replay(tmp_path, text, length_column=2)),
    )
    assert [harness.run(each).total.latency.max for each in sized] == pytest.approx(
        [0.09] * 2, 0.01
    )


def test_streams_cut_from_a_log_stay_aligned_and_add_up(tmp_path):
    text = "time_s,Model,status,size\n3,small,200,n/a\n5,large,200,7\n5,small,200,\n"
    text += "6,Large,200.0,8\n6,large,500,9\n9,large,200,10\n"
    large = replay(tmp_path, text, where={"model": "large", "status": 200}, length_column="size")
    assert (np.floor(large.times).tolist(), large.lengths.tolist()) == ([2, 3, 6], [7, 8, 10])
    parts = [read(tmp_path, text, where={"Model": model}) for model in ("small", "large")]
    assert sorted(parts[0] + parts[1]) == read(tmp_path, text)
    with pytest.raises(ValidationError, match="where: no row has"):
        read(tmp_path, text, where={"Model": "huge"})
    with pytest.raises(ValidationError, match="line 2: expected a whole length"):
        read(tmp_path, text, length_column="size")


def test_a_row_may_stand_for_many_ops(tmp_path):
    text = 'time_min,count,size\n1,0,5\n0,"1,200",4\n3,3000,6\n'
    found = replay(tmp_path, text, count_column="count", length_column="size", period=0)
    per_minute = np.bincount(found.times.astype(int) // 60)
    assert per_minute[:3].tolist() == [1200, 0, 0]
    assert per_minute[3:] == pytest.approx([1500, 1500], rel=0.06)
    assert found.lengths.tolist() == [4] * 1200 + [6] * 3000
    assert read(tmp_path, text, count_column=False) == [0, 60, 180]
    assert read(tmp_path, text, count_column=2, scatter=False) == [0] * 1200 + [180] * 3000


@pytest.mark.parametrize(
    ("rows", "period", "per_ten_seconds"),
    [
        ("0,a,50\n0,b,50\n10,b,50\n20,a,50\n20,b,50", 10, [50, 0, 50]),
        ("0,a,50\n1,b,50\n10,a,50\n11,b,50", None, [50, 50]),
    ],
    ids=["zeros left out", "sampled apart"],
)
def test_the_periods_of_one_series_among_several(tmp_path, rows, period, per_ten_seconds):
    text = f"time_s,series,n\n{rows}"
    if period:
        with pytest.raises(ValidationError, match="set period"):
            read(tmp_path, text, count_column="n", where={"series": "a"})
    a, b = (
        replay(tmp_path, text, count_column="n", where={"series": s}, period=period).times
        for s in "ab"
    )
    assert np.bincount(a.astype(int) // 10).tolist() == per_ten_seconds
    assert max(a[a < 10]) > 5
    assert not set(a) & set(b)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,2.5\n1,3", "may be a rate; set count_per"),
        ("0,-1\n1,3", "line 2: expected a count"),
        ("0,5", "one time stamp does not say how long"),
        ("0,0\n1,0", "count_column: expected 1 to 10,000,000 ops in all, got 0"),
        ("0,3000000000\n1,3000000000", "ops in all, got 6000000000"),
    ],
)
def test_bad_counts(tmp_path, rows, message):
    with pytest.raises(ValidationError, match=message):
        read(tmp_path, f"time_s,count\n{rows}", count_column="count")


@pytest.mark.parametrize("text", [b"ts,n\n0.5,7\n1,8", b'{"ts":0.5,"n":7}\n{"ts":1,"n":8}'])
def test_gzip(tmp_path, text):
    (path := tmp_path / "log").write_bytes(gzip.compress(text))
    assert ArrivalFile(path, length_column="n").read() == harness.Replay([0, 0.5], lengths=[7, 8])
    path.write_bytes(gzip.compress(text)[:-9])
    with pytest.raises(ValidationError, match="not a whole gzip file"):
        ArrivalFile(path).read()


def test_settings_reach_the_keys_of_a_log_before_and_after_it_is_read(tmp_path, capsys):
    write(tmp_path, "time,Model,size\n0,a,5\n1000,b,6\n4000,b,7\n", "log.csv")
    path = write(
        tmp_path,
        """models = [{ name = "m", timing = { kind = "linear" } }]
        streams = [{ model = "m", arrivals = { kind = "replay", path = "log.csv" } }]""",
    )
    with pytest.raises(ValidationError, match=r"streams\[0\].arrivals: .*log.csv: .*set unit"):
        harness.read_scenario(path)
    scenario = harness.read_scenario(path, settings={"unit": "ms", "speed": 2})
    assert (scenario.end, scenario.streams[0].arrivals.log.unit) == (pytest.approx(2), "ms")
    cut = harness.with_settings(scenario, {"where.Model": "b", "length_column": "size"})
    assert cut.streams[0].arrivals == harness.Replay([1, 4], speed=2, lengths=[6, 7])
    for where in "where.Model=b", 'where={ Model = "b" }':
        assert invoke(["load", str(path), "--set", "unit=ms", "--set", where, "--json", "-"]) == 0
        assert json.loads(capsys.readouterr().out)["total"]["offered"] == 2
    (tmp_path / "log.csv").unlink()  # A plan changes the speed at every point.
    assert harness.with_settings(cut, {"speed": 4}).end == pytest.approx(1)


@pytest.mark.parametrize("date", ["2024-05-17", "17 May 2024"])
@pytest.mark.parametrize(
    "ranges", [["09:30-09:31"], ["09:00-10:00", "10:00-11:00"], ["23:30-23:45", "23:45-00:00"]]
)
def test_the_end_of_a_range_is_not_taken_for_a_utc_offset(tmp_path, date, ranges):
    with pytest.raises(ValidationError, match=r"line 2: .*not a range"):
        read(tmp_path, "time\n" + "".join(f"{date} {each}\n" for each in ranges))
