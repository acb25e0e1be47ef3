#!/usr/bin/env bash
# Fine-tunes on Slurm. Ten minutes before its time limit the job saves and requeues itself, and then resumes.
# Submit it from the checkout, with the Python environment active:
#
#   sbatch --nodes 2 --gpus-per-node 8 launch/slurm.sbatch --model NAME --data FILE --output SHARED_FOLDER ...
#
# To stop it with a save, run `scancel --signal=USR1 JOB`. Plain scancel kills the ranks after the cluster's KillWait,
# 30 seconds by default, which no job can extend. A save that is cut short leaves the one before it in place.
#
#SBATCH --job-name=finetune
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export JOB_ID=$SLURM_JOB_ID
export SAVE_SECONDS=${SAVE_SECONDS:-480}
export TQDM_MININTERVAL=60  # The progress bar goes to a file.

kill_wait=$(scontrol show config | sed -n 's/^KillWait *= *//p') || true
echo "To stop with a save: scancel --signal=USR1 $SLURM_JOB_ID (plain scancel allows only ${kill_wait:-30 sec})"

# In the background, because bash runs no trap while it waits for a foreground command.
srun --kill-on-bad-exit=0 launch/multinode.sh "${#hosts[@]}" "${hosts[0]}:$port" "$@" &
srun_pid=$!

out_of_time=false
trap 'out_of_time=true; kill -USR1 "$srun_pid"' USR1
# On scancel or preemption the ranks try to save too, and leaving now would end the job. A cancelled job must not come
# back, even in its last ten minutes.
trap 'out_of_time=false' TERM

while true; do  # A trap ends the wait early.
    wait "$srun_pid" && exit 0 || status=$?
    kill -0 "$srun_pid" 2>/dev/null || break
done
if $out_of_time; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
