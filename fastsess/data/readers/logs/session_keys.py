"""The session key: the session id, the user id, or both if session ids are unique only within a user."""

from fastsess.data.readers.schema.columns import Columns
from fastsess.data.readers.schema.fields import Field, build_id_field

MAX_LOGIN_GAP_SECONDS = 1_800
MIN_SHARED_FRACTION = 0.01  # of the clicks; fewer are stray rows, such as two accounts on one device


def build_group_fields(columns: Columns) -> dict[str, Field]:
    """Return the session field, or else the user field, by role. Return both if both options are set."""
    is_user_named = bool(columns.options.user) and not columns.is_disabled("user")
    session = columns.find_column("session") if columns.options.session or not is_user_named else None
    user = columns.find_column("user") if is_user_named or not session else None
    return {role: build_id_field(columns, name, role) for role, name in (("user", user), ("session", session)) if name}


def find_secondary_user(columns: Columns, group_fields: dict[str, Field]) -> Field | None:
    """Return a detected user column that `qualify_session_ids` may add to the session key."""
    names = [] if "user" in group_fields else columns.list_candidates("user")
    names = [name for name in names if not columns.is_list(name) and name != group_fields["session"].column]
    return build_id_field(columns, names[0], "user") if names else None


def build_composite_key_sql(user: str, session: str) -> str:
    """Return SQL for "user/session". Slashes in the user id are percent-encoded, so that keys cannot collide."""
    return f"replace(replace(({user})::VARCHAR, '%', '%25'), '/', '%2F') || '/' || ({session})"


def qualify_session_ids(columns: Columns, query: str, user: Field, has_times: bool) -> str:
    """`query`, with `user_id` joined to its `group_key` if several users share session ids.

    A login also puts two users under one id, but then one takes over from the other without a time gap.
    """
    database = columns.table.database
    database.execute(
        "CREATE TABLE session_users AS SELECT group_key, min(user_id) AS first_user, count(*) AS click_count, "
        f"coalesce(min(user_id) != max(user_id), false) AS is_shared FROM ({query}) GROUP BY group_key"
    )
    (shared_fraction,) = database.fetch_row(
        "SELECT sum(click_count * is_shared::INTEGER) / sum(click_count) FROM session_users"
    )
    if shared_fraction < MIN_SHARED_FRACTION:
        return query
    joined = f"({query}) JOIN session_users USING (group_key)"
    if has_times:
        spans = (
            f"SELECT group_key, min(seconds) AS first_time, max(seconds) AS last_time FROM {joined} "
            "WHERE is_shared AND user_id NOT NULL GROUP BY group_key, user_id"
        )
        time_gap = "max(first_time) - arg_min(last_time, (first_time, last_time))"
        is_login = f"count(*) = 2 AND {time_gap} BETWEEN 0 AND {MAX_LOGIN_GAP_SECONDS}"
        (login_fraction,) = database.fetch_row(
            f"SELECT avg(is_login::INTEGER) FROM (SELECT {is_login} AS is_login FROM ({spans}) GROUP BY group_key)"
        )
        (numbered_fraction,) = database.fetch_row(
            "SELECT avg(starts_count::INTEGER) FROM (SELECT bool_or(group_key::VARCHAR IN ('0', '1')) AS starts_count "
            f"FROM ({query}) WHERE user_id NOT NULL GROUP BY user_id)"
        )
        if login_fraction > 0.5 and numbered_fraction < 0.9:
            return query
    columns.detected_schema["user"] = user.column
    user_sql = "coalesce(coalesce(user_id, CASE WHEN NOT is_shared THEN first_user END)::VARCHAR, '')"
    return f"SELECT * REPLACE ({build_composite_key_sql(user_sql, 'group_key')} AS group_key) FROM {joined}"
