"""`poolkeeper up`: etcd, the API server and the operator in the background, for one user and without a cluster."""
