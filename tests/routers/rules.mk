# Dynamo's indexer reads the engines' KV events in their tests.
ENVIRONMENTS += .venv-dynamo
test-vllm-engine test-vllm-interface test-sglang soak-sglang: .venv-dynamo/test.done

.venv-dynamo/test.done: $(BUILD)
	scripts/venv.sh .venv-dynamo ai-dynamo-runtime==1.6.1
	touch $@
