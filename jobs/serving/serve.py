"""Starting uvicorn, and stopping it cleanly."""

import ipaddress
import os
import signal
import sys
import tempfile

import uvicorn

from longhist.featurestore.address import Address
from longhist.jobs.config import Config
from longhist.jobs.errors import UsageError
from longhist.jobs.serving.settings import TOKEN_VARIABLE, Settings, token

MIN_TOKEN_LENGTH = 16
FINISH_SECONDS = 20
"""How long requests under way may take once the listener has closed."""
KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep an idle connection (Go's is 90), so that none sends into one that is being closed."""
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s [%(process)d] %(message)s", "datefmt": "%H:%M:%S"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {
        name: {"handlers": ["stderr"], "level": "INFO", "propagate": False} for name in ("longhist", "uvicorn")
    },
}


def serve(config: Config, settings: Settings, host: str, port: int, workers: int, drain: int) -> None:
    """Until SIGTERM or Ctrl-C. It then answers for `drain` more seconds, while clients move to other servers."""
    require_token(host)
    # What would stop every worker is said here, once.
    if settings.device == "cuda":
        from longhist.model.fast.precision import find_device  # a parent of CPU workers need not hold torch

        find_device(settings.device)
    try:
        Address.parse(config.redis.url.get_secret_value())
    except ValueError as error:
        raise UsageError(f"redis.url: {error}") from None
    settings.to_environment()
    # uvicorn raises the signal again once it has drained. That is a clean end, not a kill.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="longhist-metrics-") as metrics:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
        uvicorn.run(
            "longhist.jobs.serving.app:create_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            ws="none",
            lifespan="on",
            log_config=LOGGING,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=drain,
            timeout_graceful_shutdown=FINISH_SECONDS,
            timeout_worker_healthcheck=120,  # importing torch holds up a worker's reply
        )


def require_token(host: str) -> None:
    """Whoever can reach the server can write a user's events, and probe their interests through scores."""
    if token() and len(token()) < MIN_TOKEN_LENGTH:
        raise UsageError(f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} characters.")
    if not token() and not is_loopback(host):
        raise UsageError(
            f"Other machines can reach {host or 'that address'}, so it needs a token. "
            f"Set {TOKEN_VARIABLE}, for example to the output of `openssl rand -hex 32`."
        )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
