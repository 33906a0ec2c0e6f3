PYTHON ?= python3
BIN := .venv/bin
PACKAGES := dags featurestore jobs model

.PHONY: bench bench-gpu bench-scale check-gpu demo install lint soak system test test-faults test-oldest up

demo: install system
	$(BIN)/longhist demo .demo

up: install system
	$(BIN)/longhist demo .demo --keep-running

# Two processes of one thread each. Their JVMs live too briefly to repay an optimising compiler.
test: install system
	OMP_NUM_THREADS=1 JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1 $(BIN)/pytest -m 'not slow' -n 2 --dist loadfile

# Kills, outages, clusters, S3 and Azure. Tests whose server is missing say so, and are skipped.
test-faults: install system .tools build/azurite build/oldest-airflow
	PATH="$(CURDIR)/.tools/bin:$(CURDIR)/build/azurite/node_modules/.bin:$$PATH" $(BIN)/pytest -m slow

# Clicks, refreshes, upkeep, erasures, rollouts and kills at once. test-faults runs it for three minutes.
soak: install system
	LONGHIST_SOAK_MINUTES=30 $(BIN)/pytest -s tests/jobs/test_soak.py

# The quick tests, on the lowest version of each library that pyproject.toml allows. test-faults does so for Airflow.
test-oldest: system build/oldest
	build/oldest/bin/pytest -m 'not slow' --ignore tests/dags --ignore tests/jobs/local

# mypy and import-linter do not follow setuptools' package-dir, so they read the folders through links.
lint: install build/src/longhist
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/src $(BIN)/mypy -p longhist
	PYTHONPATH=build/src $(BIN)/lint-imports

bench: install system build/feast .venv/bench
	$(BIN)/python benchmarks/encoder.py mix --tokens 12000 --copies 12
	$(BIN)/python benchmarks/encoder.py 8192 --copies 12
	$(BIN)/python benchmarks/encoder.py short --tokens 8000 --copies 20
	$(BIN)/python benchmarks/encoder.py mix --train --tokens 3600 --peers causal
	$(BIN)/python benchmarks/host.py
	$(BIN)/python benchmarks/ingest.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/daily.py
	$(BIN)/python benchmarks/store.py
	$(BIN)/python benchmarks/scorer.py
	$(BIN)/python benchmarks/serve.py
	$(BIN)/python benchmarks/dag_parsing.py
	$(BIN)/python benchmarks/click_latency.py

# About an hour on two cores, and 45 GB of disk.
bench-scale: install system
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/ageing.py
	$(BIN)/python benchmarks/extremes.py

# It installs nothing: $(PYTHON) needs torch, pyarrow, safetensors and pytest.
bench-gpu: export PYTHONPATH = $(CURDIR)/build/src
bench-gpu: build/src/longhist
	$(PYTHON) benchmarks/encoder.py mix --device cuda --files --tokens 2000000 --copies 40 --peers flex
	$(PYTHON) benchmarks/encoder.py mix --device cuda --train --tokens 500000 --peers flex
	PYTHONPATH=$(PYTHONPATH):tests $(PYTHON) -m pytest --noconftest -c /dev/null --rootdir . tests/model/test_inference.py

# Compiles the GPU's kernels with no GPU. Triton is kept apart, since torch would use it wherever it found it.
check-gpu: export PYTHONPATH = build/triton
check-gpu: install build/triton
	$(BIN)/python scripts/check_gpu.py

install: .venv/installed

system:
	@scripts/system-packages

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

.tools:
	-micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge docker-compose etcd go-nocgo kubernetes-client kubernetes-server seaweedfs

build/triton: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $@ triton
	touch $@

build/azurite:
	-npm install --silent --prefix $@ azurite@3.37.0

build/oldest: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@ --resolution lowest-direct --editable '.[evaluate,serve,spark,train]'
	$(BIN)/uv pip install --quiet --python $@ httpx hypothesis psutil pytest pytest-timeout

# Airflow 3.1.0 and the light package. Airflow's own libraries are as in its week of release, as its constraints pin them.
build/oldest-airflow: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@ --resolution lowest-direct --exclude-newer 2025-09-27 --editable '.[airflow]' \
		'pytest>=8.4' 'pytest-timeout>=2.4'

# Feast pins other versions of our libraries.
build/feast:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet 'feast[redis,glide]'

build/src/longhist:
	mkdir -p $@
	for package in $(PACKAGES); do ln -s ../../../$$package $@/$$package; done
