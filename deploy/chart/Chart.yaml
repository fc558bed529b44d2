apiVersion: v2
name: kvconnector
description: One shared KV cache store on each node, and its metrics
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
