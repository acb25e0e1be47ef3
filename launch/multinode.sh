#!/usr/bin/env bash
# Starts this host's ranks of a job that spans several hosts. Run the same command on each of them:
#
#   launch/multinode.sh HOSTS FIRST_HOST[:PORT] --model NAME --data FILE --output SHARED_FOLDER ...
#
# Environment:
#   RANKS_PER_HOST  default: one per GPU
#   MAX_RESTARTS    how often a failed job resumes from its newest checkpoint; default: 3
#   SAVE_SECONDS    how long the ranks get to save after SIGTERM or SIGUSR1; default: 300
#   JOB_ID          tells apart jobs that share FIRST_HOST:PORT
set -euo pipefail

if (($# < 3)) || [[ ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 HOSTS FIRST_HOST[:PORT] --model NAME [finetune.py's other options]" >&2
    exit 2
fi
hosts=$1 first_host=$2
shift 2

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-300}
host_options=$(python3 "$(dirname "$0")/host_options.py" "$first_host")
read -ra host_options <<<"$host_options"

# With exec, a signal for this script reaches torchrun, which hands it to the ranks.
exec torchrun \
    --nnodes "$hosts" \
    --nproc-per-node "${RANKS_PER_HOST:-gpu}" \
    --rdzv-backend c10d \
    --rdzv-endpoint "$first_host" \
    "${host_options[@]}" \
    --rdzv-id "${JOB_ID:-finetune}" \
    --max-restarts "${MAX_RESTARTS:-3}" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$(dirname "$0")/finetune.py" "$@"
