.PHONY: bench bench-vllm bench-scheduler bench-mooncake bench-shared bench-events
bench: bench-vllm bench-scheduler bench-sglang bench-mooncake bench-shared bench-events

VLLM_REQUIREMENTS := tests/plugins/vllm/requirements

bench-vllm: .venv-peers/bench.done
	scripts/system-packages.sh
	scripts/servers.sh
	.venv-peers/bin/python -m tests.benchmarks.vllm_peers $(ARGS)

bench-scheduler: .venv-vllm/test.done
	.venv-vllm/bin/python -m tests.benchmarks.vllm_scheduler $(ARGS)

bench-mooncake: .venv/test.done
	scripts/system-packages.sh
	$(BIN)/python -m tests.benchmarks.mooncake_delay $(ARGS)

bench-shared: .venv/test.done
	scripts/servers.sh
	$(BIN)/python -m tests.benchmarks.shared_tiers $(ARGS)

bench-events: .venv/test.done
	$(BIN)/python -m tests.benchmarks.router_events $(ARGS)

# Parts of vLLM ask for the version of a distribution named vllm, which this build goes without.
.venv-peers/bench.done: $(BUILD) $(wildcard $(VLLM_REQUIREMENTS)/*.txt) tests/benchmarks/overrides.txt
	scripts/venv.sh --torch .venv-peers --reinstall-package kvconnector --editable '.[mooncake-cpu,valkey]' \
		--overrides $(VLLM_REQUIREMENTS)/overrides.txt --overrides tests/benchmarks/overrides.txt \
		--requirements $(VLLM_REQUIREMENTS)/cpu.txt lmcache==0.5.7.post1 matplotlib
	cd .venv-peers/lib/python*/site-packages && mkdir -p vllm-0.32.0+cpu.dist-info && \
		printf 'Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0+cpu\n' > vllm-0.32.0+cpu.dist-info/METADATA
	touch $@

.PHONY: soak-audit
soak: soak-audit

soak-audit: .venv/test.done
	$(BIN)/python -m tests.benchmarks.audit_noise
