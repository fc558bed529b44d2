.PHONY: test-fastdeploy
test-engines: test-fastdeploy
ENVIRONMENTS += .venv-paddle

# FastDeploy 2.x cannot be installed from a registry; the package there named `fastdeploy` is an unrelated project.
test-fastdeploy: .venv-paddle/test.done
	scripts/system-packages.sh
	.venv-paddle/bin/python -m pytest -o addopts=--import-mode=importlib $(ARGS) tests/plugins/fastdeploy

# A Paddle user must be able to go without torch, so the build fails if anything brings it in.
.venv-paddle/test.done: $(BUILD)
	scripts/venv.sh .venv-paddle --exact --reinstall-package kvconnector --editable '.[mooncake-cpu]' \
		paddlepaddle==3.3.1 setuptools pytest pytest-timeout hypothesis
	.venv-paddle/bin/python -c 'import importlib.util as u; assert not u.find_spec("torch"), "torch was installed"'
	touch $@
