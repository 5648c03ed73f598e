import pytest

from fastsess.data import read_sessions
from fastsess.errors import InputError

pytest.importorskip("duckdb")

TIMESTAMP = 1706713445  # 2024-01-31 15:04:05 UTC


@pytest.fixture
def read_times(write):
    def read_times(*times, **options):
        rows = "".join(f"1;{number};{time}\n" for number, time in enumerate(times))
        return read_sessions(write("session;item;time\n" + rows), **options)

    return read_times


@pytest.mark.parametrize(
    "time",
    [
        *("2024-01-31T15:04:05Z", "2024-01-31 15:04:05.000", "2024/1/31 15:04:05", "2024-01-31 15:04:05 UTC"),
        *("2024-01-31T17:04:05+02:00", "2024-01-31 10:04:05 -0500", "2024-01-31 03:04:05 PM", "20240131150405"),
        *("31/01/2024 15:04:05", "1/31/2024 3:04:05 PM", "31.01.2024 15:04:05,0", "2024.01.31 15:04:05"),
        *("31 Jan 2024 15:04:05", "January 31, 2024 15:04:05", "1/31/24 15:04:05"),
        *("January 31st, 2024 15:04:05", "Jan 31, 2024 @ 15:04:05.000", "31-JAN-24 03.04.05.000000 PM"),
        *("1/31/2024 3:04:05PM", "1/31/2024 3:04:05 p.m.", "31.01.2024, 15:04:05 Uhr", "2024年1月31日 15:04:05"),
        (TIMESTAMP + 62_135_596_800) * 10**7,
        *(TIMESTAMP, TIMESTAMP * 10**3, TIMESTAMP * 10**6, TIMESTAMP * 10**9, "1,706,713,445", "1.706.713.445,00"),
    ],
)
def test_timestamp_formats_parse_to_equal_times(read_times, time):
    assert read_times(time).times.tolist() == pytest.approx([TIMESTAMP], abs=1e-6, rel=0)


def test_timestamps_keep_second_precision(read_times):
    assert read_times(1700000002, 1700000000, 1700000001).to_lists() == [["1", "2", "0"]]


def test_date_order_is_inferred_or_required(read_times):
    with pytest.raises(InputError, match=r"line 2: the date '01/02/2024'.*--date-order"):
        read_times("01/02/2024", "02/01/2024")
    assert read_times("01/02/2024", "02/01/2024", date_order="dmy").to_lists() == [["1", "0"]]
    assert read_times("01/02/2024", "02/01/2024", date_order="mdy").to_lists() == [["0", "1"]]
    assert read_times(*["01/02/2024"] * 3000, "13/01/2024").to_lists()[0][0] == "3000"


@pytest.mark.parametrize(
    ("valid", "bad"),
    [
        *((TIMESTAMP, bad) for bad in (TIMESTAMP * 1000, 0, "nan", "inf", "")),
        *(("2024-01-31", bad) for bad in ("01/02/20", "2024-02-30", "infinity", "2024-01-31 10:00:00 soon")),
        ("31/01/2024", "01/32/2024"),
    ],
)
def test_inconsistent_timestamp_is_an_invalid_row(read_times, valid, bad):
    with pytest.raises(InputError, match="line 4"):
        read_times(valid, valid, bad)


def test_small_numbers_are_ordinals_without_time_unit(read_times):
    sessions = read_times(10, 9, 2)
    assert (sessions.to_lists(), sessions.times) == ([["2", "1", "0"]], None)
    assert read_times(4000, 0, 60, time_unit="s", gap="30m").to_lists() == [["1", "2"], ["0"]]


def test_excel_serial_dates_need_time_unit(read_times):
    with pytest.raises(InputError, match="--time-unit"):
        read_times("45322.62783564815")
    assert read_times("45322.62783564815", time_unit="excel").times.tolist() == [TIMESTAMP]


def test_timestamps_are_detected_under_unknown_names(write):
    path = write("session,item,moment\n1,a,2024-01-02\n1,b,2024-01-01\n")
    with pytest.raises(InputError, match=r"'moment' .* looks like click times.*--time"):
        read_sessions(path)
    assert read_sessions(path, time="moment").to_lists() == [["b", "a"]]
    assert read_sessions(path, time="none").to_lists() == [["a", "b"]]


def test_time_format_accepts_strptime_patterns(read_times):
    assert read_times("15h04m05 31-01-2024", time_format="%Hh%Mm%S %d-%m-%Y").times.tolist() == [TIMESTAMP]


def test_date_and_time_columns_are_joined(write):
    assert read_sessions(write("session,item,date,time\n1,a,31.01.2024,15:04:05\n")).times.tolist() == [TIMESTAMP]


def test_order_column_applies_only_without_timestamps(write):
    rows = "\n1,a,2,2024-01-31\n1,b,1,2024-01-31\n"
    assert read_sessions(write("session,item,order,date" + rows)).to_lists() == [["b", "a"]]
    assert read_sessions(write("session,item,order,note" + rows)).to_lists() == [["b", "a"]]
    assert read_sessions(write("session,item,order,time" + rows)).to_lists() == [["a", "b"]]


@pytest.mark.parametrize(
    "time",
    [
        *("2024-01-31 16:04:05 CET", "2024-01-31 07:04:05 PST", "2024-01-31 16:04:05 Europe/Paris"),
        *("2024-01-31 10:04:05 AM EST", "2024-01-31 17:04:05 GMT+2", "20240131T150405Z", "20240131150405000"),
        *("Wed, 31 Jan 2024 15:04:05 GMT", "[31/Jan/2024:16:04:05 +0100]", "Wed Jan 31 15:04:05 UTC 2024"),
        *("Wed Jan 31 2024 16:04:05 GMT+0100 (Central European Time)", "Jan 31, 2024 at 3:04:05\u202fPM"),
    ],
)
def test_timestamps_accept_zones_and_server_log_formats(read_times, time):
    assert read_times(time).times.tolist() == [TIMESTAMP]


@pytest.mark.parametrize(("time", "seconds"), [("202401311504", TIMESTAMP - 5), ("2024013115", TIMESTAMP - 245)])
def test_compact_times_are_not_epochs(read_times, time, seconds):
    assert read_times(time).times.tolist() == [seconds]


@pytest.mark.parametrize(
    "time", ["2024-01-31 09:04:05", "2024-01-31 09:04:05 CST", "1/31/2024 9:04:05 AM", "2024-01-31T15:04:05Z"]
)
def test_time_zone_applies_to_times_without_an_offset(read_times, time):
    assert read_times(time, time_zone="America/Chicago").times.tolist() == [TIMESTAMP]


def test_ambiguous_or_unknown_zone_is_rejected(read_times):
    with pytest.raises(InputError, match=r"IST.*--time-zone"):
        read_times("2024-01-31 09:04:05 IST")
    with pytest.raises(InputError, match="IANA name"):
        read_times("2024-01-31", time_zone="Mars")


@pytest.mark.parametrize(
    ("header", "later", "earlier"),
    [
        ("date,hit_at", f"20240131,{TIMESTAMP + 9}000", f"20240131,{TIMESTAMP}000"),
        ("date,created_at", "2024-01-31,2024-01-31 16:00", "2024-01-31,2024-01-31 15:04:05"),
        ("time,viewed_at", "00:00:03,2024-01-31 16:00", "00:00:40,2024-01-31 15:04:05"),
        ("time,timestamp", f"3.5,{TIMESTAMP + 9}", f"40,{TIMESTAMP}"),
        ("Datum,time", "31.01.2024,16:00:00", "31.01.2024,15:04:05"),
        ("year,month,day,hour,minute,second", "2024,1,31,16,0,0", "2024,1,31,15,4,5"),
    ],
)
def test_values_decide_between_time_columns(write, header, later, earlier):
    sessions = read_sessions(write(f"session,item,{header}\n1,b,{later}\n1,a,{earlier}\n"))
    assert (sessions.to_lists(), sessions.times[0]) == ([["a", "b"]], TIMESTAMP)


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("fecha", f"{TIMESTAMP}000", f"{TIMESTAMP + 9}000"),
        ("fecha", "31 Jan 2024 15:04", "31 Jan 2024 15:05"),
        ("fecha", "45322.628", "45322.629"),
        ("position,seen", "8,2024-01-31 15:04", "3,2024-01-31 15:05"),
        ("date,Uhrzeit", "2024-01-31,15:04", "2024-01-31,15:05"),
        ("date,seen", "2024-06-01,2024-01-31 15:04", "2024-06-01,2024-01-31 15:05"),
        ("time,seen", "8,2024-01-31 15:04", "3,2024-01-31 15:05"),
    ],
)
def test_unrecognized_time_column_is_named_in_an_error(write, header, first, second):
    with pytest.raises(InputError, match=f"'{header.split(',')[-1]}'.*--time"):
        read_sessions(write(f"session,item,{header}\n1,a,{first}\n1,b,{second}\n"))


def test_ids_and_item_dates_are_not_click_times(write):
    rows = "".join(f"{row // 4},{row % 6},{TIMESTAMP + row},2020-01-1{row % 6}\n" for row in range(12))
    assert read_sessions(write("session,item,request_id,released\n" + rows)).times is None


def test_durations_do_not_sort_clicks(read_times):
    with pytest.raises(InputError, match=r"like a duration; set --time"):
        read_times(45, 8, 120)


def test_two_digit_years_in_compact_times_are_ambiguous(read_times):
    with pytest.raises(InputError, match="--time-format"):
        read_times(240131150405)
    assert read_times(240131150405, time_format="%y%m%d%H%M%S").times.tolist() == [TIMESTAMP]


@pytest.mark.parametrize("placeholder", ["1970-01-01 00:00:00", "0001-01-01T00:00:00"])
def test_placeholder_date_is_an_invalid_row(read_times, placeholder):
    times = ("2024-01-31 10:00", placeholder, "2024-01-31 10:01")
    with pytest.raises(InputError, match=f"line 3: '{placeholder}'"):
        read_times(*times)
    assert read_times(*times, skip_bad_rows=True).to_lists() == [["0", "2"]]


def test_dates_relative_to_the_epoch_are_valid(read_times):
    assert read_times("1970-01-01 00:00:05", "1970-01-01 00:00:00").times.tolist() == [0, 5]


def test_rounded_epoch_times_are_rejected(read_times):
    with pytest.raises(InputError, match="were rounded"):
        read_times("1.70001E+12", "1.70002E+12")
    assert read_times("1.700000000123E+12").times.tolist() == [1700000000.123]


def test_newest_first_log_reverses_equal_times(read_times):
    assert read_times(*(TIMESTAMP + offset for offset in (2, 1, 1, 0))).to_lists() == [["3", "2", "1", "0"]]
    assert read_times(*(TIMESTAMP + offset for offset in (2, 1, 1, 0, 3))).to_lists() == [["3", "1", "2", "0", "4"]]


def test_hour_and_minute_columns_refine_a_date(write):
    sessions = read_sessions(write("session,item,date,hour,minute\n1,b,2024-01-31,15,4\n1,a,2024-01-31,9,4\n"))
    assert (sessions.to_lists(), sessions.times[1]) == ([["a", "b"]], TIMESTAMP - 5)
