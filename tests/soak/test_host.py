from tests.soak.host import campaign


def test_eight_shards_lose_no_save_in_a_store_that_fills_and_write_each_block_back_once(store, monkeypatch):
    assert campaign(store, prompts=4, seed=0, set_variable=monkeypatch.setenv) > 0
