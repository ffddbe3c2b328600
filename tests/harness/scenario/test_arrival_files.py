import re

import pytest

from mldev import ValidationError
from mldev.harness import ArrivalFile
from mldev.harness.scenario import fields
from support.scenarios import write


def read(folder, text, **options):
    return ArrivalFile(write(folder, text, "log.csv"), **options).read().times.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0\n0.25\n1.5\n",
        "11.5\n10\n10.25",
        "\ufeffTime\r\n0\r\n\r\n.25\r\n15e-1\r\n\r\n",
        "Requests of 17 May\nexported,2024\n\nid,Timestamp,path\n1,0,/a\n2,0.25,/b\n,,\n3,1.5,/c\n",
        "# a comment\nid;arrival time;user\n1;0;a\n2;0.25;b\n3;1.5;c\n",
        "id;time\n1;0\n2;0,25\n3;1,5\n",
        "user\tts\na\t1715938200.000000001\nb\t1715938200.250000001\nc\t1715938201.500000001\n",
        "timeMs,size\n1715938200000,4\n1715938200250,4\n1715938201500,4\n",
        "offset (\N{MICRO SIGN}s)\n0\n250000\n1500000\n",
        "2024-05-17T23:59:59Z\n2024-05-17 23:59:59.250+00:00\n2024-05-18T02:00:00.5+02:00\n",
        "a,2024-05-17 09:30:00,7\nb,2024-05-17 09:30:00.25,8\nc,2024-05-17 09:30:01.5,9\n",
        '"2024-05-17 09:30:00,000"\n"2024-05-17 09:30:00,250"\n"2024-05-17 09:30:01,500"\n',
        "ts,agent\n0,Mozilla (X11; Linux)\n0.25,Mozilla (X11; Linux)\n1.5,curl\n",
        'agent,ts\n"a; b",0\n"a; b",0.25\n"a | b",1.5\n',
        "user;ts\nDoe, J;0\nDoe, J;0,25\nDoe, J;1,5\n",
        "# time_ms\n0\n250\n1500\n",
        "# size,time [millisec]\n4,0\n4,250\n4,1500\n",
        "at,request_time\n2024-05-17T09:30:00,3\n2024-05-17T09:30:00.25,1\n20240517T093001.5,2\n",
        "time,response time\n0,3\n0.25,1\n1.5,2\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == [0, 0.25, 1.5]


def test_options(tmp_path):
    table = "sent,done\n2,5\n3,9\n"
    assert read(tmp_path, table, column="Done") == read(tmp_path, table, column=2) == [0, 4]
    assert read(tmp_path, table, column=1, unit="ms", origin=0) == [0.002, 0.003]
    assert read(tmp_path, "Time (days)\n1\n1.5\n") == [0, 43_200]
    assert read(tmp_path, "Time (min)\n1\n1.5\n") == [0, 30]
    assert read(tmp_path, "2024-05-17T09:30:02\n", origin="2024-05-17T09:30:00") == [2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time\n1\nsoon\n2\n", "line 3: expected a number such as 1.25, or an ISO time"),
        ("time\nsoon\n1\n2\n", "line 2: expected a number"),
        ("time\n1\nnan\n", "line 3: expected a number"),
        ("id,time\n1,1\n2,\n", "line 3: expected a number"),
        ("17/05/2024 09:30\n", "line 1: expected a number"),
        ("time\n2024-13-01T00:00\n", "line 2: '2024-13-01T00:00' is not a valid ISO time"),
        ("2024-05-17T09:30Z\n2024-05-17T09:31\n", "line 2: expected a time with a UTC offset"),
        ("1\n2024-05-17T09:31\n", "line 2: expected a number like the first row"),
        ("time\n0,5\n1,5\n", "line 2: 2 cells, where the top row has 1"),
        ("0\n0,5\n1,5\n", "line 2: 2 cells"),
        ("0,5\n1,5\n", "line 1: cannot tell which"),
        ("id;time\n1;1.200\n2;1,5\n", "line 3: 1,5 is ambiguous"),
        ('time\n"1,200"\n', "line 2: 1,200 is ambiguous"),
        ("2024-05-17 09:30:00,250\n2024-05-17 09:30:01,500\n", "line 1: cannot tell"),
        ("a,b\n1,2\n", "line 2: cannot tell which of ['a', 'b'] is the arrival time; set column"),
        ("id,response time\n1,2\n", "line 2: cannot tell which"),
        ("1715938200000\n", 'line 1: 1715938200000 is too large for seconds; set unit to "ms"'),
        ("0\n1715938200\n", "line 2: 1715938200 is over 366 days"),
        ("time\n", "line 1: expected seconds or ISO times, found none"),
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


def test_an_unknown_column_and_a_late_origin(tmp_path):
    with pytest.raises(ValidationError, match="no heading 'snt'; did you mean 'sent'"):
        read(tmp_path, "sent,done\n2,5\n", column="snt")
    with pytest.raises(ValidationError, match="origin: expected a time up to 366 days before"):
        read(tmp_path, "2\n", origin=3)


def test_too_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(fields, "MAX_ARRIVALS", 100)
    with pytest.raises(ValidationError, match="above the limit of 100 rows"):
        read(tmp_path, "1\n" * 1000)
