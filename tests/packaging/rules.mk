# Tests of the built wheel: on the oldest and the newest Python, and with the lowest version of each dependency.
.PHONY: test-pythons test-lowest test-lowest-core test-lowest-transformers

PYTHONS := $(shell sed -n 's/.*Python :: \(3\.[0-9]*\)".*/\1/p' pyproject.toml)
OLDEST := $(firstword $(PYTHONS))
NEWEST := $(lastword $(PYTHONS))
ENVIRONMENTS += .venv-$(OLDEST) .venv-$(NEWEST) .venv-lowest .venv-lowest-transformers

# These need neither torch nor transformers. pytest fails on a path that no longer exists.
PORTABLE_TESTS := $(addprefix tests/,test_connector.py test_settings.py dispatch/test_faults.py dispatch/test_cuts.py \
	testing/test_local.py::TestBothTiers local/test_damage.py local/test_forks.py memory/test_kernel.py \
	cli/test_doctor.py cli/test_store_commands.py telemetry) \
	-k 'not (harmed or flipped_bytes or random_histories or bad_block_table or each_kernel or doctor_shows_each)'

# Between them these use every dependency. Left out: dtypes that the lowest torch lacks, and tests that need transformers.
LOWEST_TESTS := $(addprefix tests/,test_settings.py dispatch/test_faults.py dispatch/test_audit.py keys cli telemetry \
	memory/test_cache.py memory/test_kernel.py memory/gpu testing/test_local.py::TestBothTiers plugins/mooncake/test_example.py \
	plugins/s3/test_objects.py plugins/valkey/test_conformance.py::TestOneServer tenants/test_encryption.py) \
	--ignore tests/cli/test_replay_chats.py \
	-k 'not (random_histories and TestOneServer or fnuz or a_hub_id or real_hub_cache or transformers_plugin or doctor_shows_each)'

# Prompt lookup fails in transformers 5.0 itself, for a model with no end token.
LOWEST_TRANSFORMERS_TESTS := tests/plugins/transformers/test_generate.py -k 'not assisted'

# Newer Pythons warn of a SQLite connection that is never closed. This makes that a failure.
NO_UNCLOSED_DATABASE := -W 'error:unclosed database' -W 'error:Exception ignored while finalizing database'

test-pythons: test-python-$(OLDEST) test-python-$(NEWEST)

test-python-3.%: .venv-3.%/test.done wheels
	scripts/test-wheel.sh .venv-3.$* $(NO_UNCLOSED_DATABASE) $(PORTABLE_TESTS) $(ARGS)

.PRECIOUS: .venv-3.%/test.done
.venv-3.%/test.done: $(BUILD)
	python=$$(scripts/find-python.sh 3.$*) && PYTHON=$$python \
		scripts/venv.sh .venv-3.$* --requirements pyproject.toml --extra testing pytest-timeout
	touch $@

test-lowest: test-lowest-core test-lowest-transformers

test-lowest-core: .venv-lowest/test.done wheels
	scripts/system-packages.sh
	scripts/servers.sh
	scripts/test-wheel.sh .venv-lowest $(LOWEST_TESTS) $(ARGS)

test-lowest-transformers: .venv-lowest-transformers/test.done wheels
	scripts/test-wheel.sh .venv-lowest-transformers $(LOWEST_TRANSFORMERS_TESTS) $(ARGS)

.venv-lowest/test.done: $(BUILD) scripts/lowest.sh
	scripts/lowest.sh .venv-lowest $(OLDEST) bench encryption mooncake-cpu plot s3 testing torch valkey
	touch $@

# transformers needs a later torch and safetensors than the core does, so it has an environment of its own.
.venv-lowest-transformers/test.done: $(BUILD) scripts/lowest.sh
	scripts/lowest.sh .venv-lowest-transformers $(OLDEST) testing transformers
	touch $@
