"""The models of ElasticPool and ArrayJob. The CRDs and docs/reference.md are generated from them."""
