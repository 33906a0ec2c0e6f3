# Postgres, Redis and Airflow on one machine, for the folder that holds your longhist.toml and logs:
#   export LONGHIST_PROJECT=$PWD POSTGRES_PASSWORD=...
#   docker compose -f docker/compose.yaml up --build
# The UI is at http://127.0.0.1:8080, and the api-server's log gives the password of "admin".
# For `longhist serve` at http://127.0.0.1:8321, also export LONGHIST_SERVE_TOKEN, and put `--profile serve` before `up`.
name: longhist

x-airflow: &airflow
  image: longhist-cpu
  pull_policy: never
  restart: unless-stopped
  environment:
    AIRFLOW__CORE__DAGS_FOLDER: /dags
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__LOAD_EXAMPLES: "false"
    AIRFLOW__CORE__PARALLELISM: "8"
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://airflow@postgres/airflow
    AIRFLOW__SCHEDULER__BATCH_ASSET_EVENTS: "true"
    LONGHIST_CONFIG: /project/longhist.toml
    LONGHIST_REDIS_URL: redis://redis:6379/0
    PGPASSWORD: ${POSTGRES_PASSWORD:?Choose a password for Postgres}
  volumes:
    # The logs, and the keys that `migrate` makes up and every component must share.
    - airflow:/airflow
    - ./longhist_dags.py:/dags/longhist_dags.py:ro
    - ${LONGHIST_PROJECT:?Name the folder that holds longhist.toml}:/project
    - warehouse:/project/warehouse
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password for Postgres}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, --host=127.0.0.1, --username=airflow], interval: 2s, retries: 30}

  redis:
    image: redis:7
    restart: unless-stopped
    # With only snapshots, reads would fail after each restart, until the next publish.
    command: [redis-server, --maxmemory-policy, noeviction, --appendonly, "yes"]
    ports: ["127.0.0.1:6379:6379"]
    volumes: [redis:/data]
    healthcheck: {test: [CMD, redis-cli, ping], interval: 2s, retries: 30}

  migrate:
    <<: *airflow
    build: {context: .., dockerfile: docker/cpu.Dockerfile, args: [TORCH_INDEX]}
    pull_policy: build
    restart: "no"
    command: [airflow, db, migrate]
    depends_on:
      postgres: {condition: service_healthy}

  api-server:
    <<: *airflow
    command: [airflow, api-server]
    ports: ["127.0.0.1:8080:8080"]

  scheduler:
    <<: *airflow
    command: [airflow, scheduler, --skip-serve-logs]
    shm_size: 2gb

  dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]

  triggerer:
    <<: *airflow
    command: [airflow, triggerer, --skip-serve-logs]

  serve:
    profiles: [serve]
    image: longhist-cpu
    pull_policy: never
    restart: unless-stopped
    # Inside its container it must listen beyond loopback, so it refuses to start without a token.
    command: [longhist, serve, --host=0.0.0.0]
    environment:
      LONGHIST_CONFIG: /project/longhist.toml
      LONGHIST_REDIS_URL: redis://redis:6379/0
      LONGHIST_SERVE_TOKEN: ${LONGHIST_SERVE_TOKEN:-}
    ports: ["127.0.0.1:8321:8321"]
    volumes:
      - ${LONGHIST_PROJECT:?Name the folder that holds longhist.toml}:/project
      - warehouse:/project/warehouse
    stop_grace_period: 30s
    depends_on:
      migrate: {condition: service_completed_successfully} # which builds the image
      redis: {condition: service_healthy}

volumes:
  airflow:
  postgres:
  redis:
  warehouse:
