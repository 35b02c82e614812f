#!/usr/bin/env bash
# Run this on every node, each with its own NODE_RANK:
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multi_node.sh launch/train.py --steps 50
# RANKS_PER_NODE defaults to one for each GPU. On CPUs, set it, and set GLOO_SOCKET_IFNAME if
# the host's name does not resolve to the address that the other nodes reach.
set -euo pipefail
exec torchrun \
    --nnodes "${NODES:?the number of nodes}" \
    --node-rank "${NODE_RANK:?this node, counted from 0}" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "${MASTER_ADDR:?the address of node 0}" \
    --master-port "${MASTER_PORT:-29500}" \
    "$@"
