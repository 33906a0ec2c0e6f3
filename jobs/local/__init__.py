"""Redis and Airflow on this machine, for the demo and for trying things."""
