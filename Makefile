BIN := .venv/bin
# Activates .venv for one command. Without bytecode, every rank and worker would compile sparkhf again.
RUN := env -u SPARK_HOME -u PYTHONDONTWRITEBYTECODE PATH="$(CURDIR)/$(BIN):$$PATH"

# Two processes take whole files, in the order given. Slow folders come first, so that both end together.
PYTEST := pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: test test-tables test-examples test-distributed test-all test-real-models test-platforms test-long
.PHONY: test-servers test-oldest test-17.3 quick lint api benchmark soak pins setup horovod

test: setup
	$(RUN) $(PYTEST) -m "not long and not examples" tests/e2e tests/spark tests/golden tests/gpu tests/unit

# These tests follow a table through many runs of a job.
TABLES := tests/incremental tests/enrichment tests/documents tests/judging tests/cascades

test-tables: setup
	$(RUN) $(PYTEST) -m "not long" $(TABLES)

test-examples: setup
	$(RUN) $(PYTEST) -m examples tests/e2e tests/unit/test_api.py

test-distributed: horovod
	$(RUN) $(PYTEST) -m "not long" tests/distributed

test-all: test test-tables test-examples test-distributed
test-all: test-real-models test-servers test-platforms test-long test-oldest test-17.3

test-real-models: setup
	$(RUN) $(PYTEST) tests/real_models

test-servers: setup
	scripts/setup-llama.sh
	$(RUN) pytest tests/servers

test-platforms: horovod
	scripts/setup-platforms.sh
	$(RUN) $(PYTEST) tests/platforms

test-long: horovod
	$(RUN) pytest -n 2 -m long tests/distributed tests/spark $(TABLES)

# The engine, the UDF, the scoring job, documents and training, on the stacks of Databricks' ML runtimes 15.4 and 17.3.
CORE := tests/spark/test_core.py tests/unit/engine/test_engine.py tests/unit/training/test_training_loop.py
CORE += tests/gpu/test_training_on_gpu.py tests/documents/test_core.py

test-oldest test-17.3: test-%:
	scripts/setup-stack.sh $*
	env -u SPARK_HOME -u PYTHONDONTWRITEBYTECODE PATH="$(CURDIR)/.venv-$*/bin:$$PATH" $(PYTEST) $(CORE)

quick: setup
	$(RUN) $(PYTEST) -m "not examples" tests/unit

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the public signatures and the docs' tables of settings again, after a change to a setting.
api: setup
	$(BIN)/python scripts/write_api.py

benchmark:
	scripts/setup.sh benchmark
	$(RUN) python -m benchmarks $(ARGS)

soak:
	scripts/setup-platforms.sh
	$(RUN) python -m benchmarks.soak $(ARGS)

# Resolves constraints.txt again after a change to setup.cfg; versions already pinned there are kept.
pins:
	echo uv | $(BIN)/uv pip compile --quiet --all-extras --no-header --no-annotate setup.cfg - -o constraints.txt

setup:
	scripts/setup.sh test

horovod: setup
	scripts/build-horovod.sh
