.PHONY: test-fastdeploy
test-engines: test-fastdeploy
environments: .venv-paddle/test.done

# FastDeploy 2.x cannot be installed from a registry; the package there named `fastdeploy` is an unrelated project.
test-fastdeploy: .venv-paddle/test.done
	scripts/system-packages.sh
	.venv-paddle/bin/python -m pytest -o addopts=--import-mode=importlib $(ARGS) tests/plugins/fastdeploy

.venv-paddle/test.done: $(BUILD)
	scripts/venv.sh .venv-paddle --reinstall-package kvconnector --editable '.[mooncake-cpu]' \
		paddlepaddle==3.3.1 setuptools pytest pytest-timeout hypothesis
	touch $@
