class AttentionStoreSDKError(Exception):
    pass
