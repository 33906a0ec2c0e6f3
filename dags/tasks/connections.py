"""Airflow connections as the environment variables that the commands read."""

import json
from urllib.parse import quote, urlencode

from airflow.sdk import Connection
from airflow.sdk.log import mask_secret

from longhist.jobs.config.airflow import AirflowConfig

AWS_EXTRAS = {
    "aws_session_token": "AWS_SESSION_TOKEN",
    "endpoint_url": "AWS_ENDPOINT_URL",
    "region_name": "AWS_REGION",
}


def connection_environment(airflow: AirflowConfig) -> dict[str, str]:
    environment = {}
    if airflow.redis_connection:
        url = environment["LONGHIST_REDIS_URL"] = redis_url(Connection.get(airflow.redis_connection))
        mask_secret(url)
    if airflow.aws_connection:
        aws = Connection.get(airflow.aws_connection)
        found = {variable: aws.extra_dejson.get(extra) for extra, variable in AWS_EXTRAS.items()}
        found |= {"AWS_ACCESS_KEY_ID": aws.login, "AWS_SECRET_ACCESS_KEY": aws.password}
        environment |= {variable: str(value) for variable, value in found.items() if value}
    return environment


def redis_url(connection: Connection) -> str:
    """From the fields that Airflow's Redis provider uses. With no host, the password field is the whole URL."""
    if not connection.host:
        if "://" not in (connection.password or ""):
            raise ValueError(f"Connection {connection.conn_id} needs a host, or a whole Redis URL as its password.")
        return str(connection.password)
    extra = json.loads(connection.extra or "{}")
    tls = connection.conn_type == "rediss" or str(extra.get("ssl")).lower() == "true"
    login, password = (quote(field or "", safe="") for field in (connection.login, connection.password))
    credentials = f"{login}:{password}@" if password else ""
    database = extra.get("db") or connection.schema or 0
    certificates = urlencode({name: value for name, value in extra.items() if tls and name.startswith("ssl_")})
    url = f"{'rediss' if tls else 'redis'}://{credentials}{connection.host}:{connection.port or 6379}/{database}"
    return f"{url}?{certificates}" if certificates else url
