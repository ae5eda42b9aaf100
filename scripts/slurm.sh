#!/bin/bash
# Run a recipe under Slurm, and save before the job ends:  sbatch scripts/slurm.sh prune save_folder=/shared/prune
# Submit it again to resume. `scancel --batch --signal=USR1 JOB` makes it save and stop.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8
#SBATCH --exclusive --mem=0  # All of each node's cores and memory. Slurm's default can be one core for all its ranks.
#SBATCH --signal=B:USR1@900

export FIRST_NODE PID_FILE RANKS_PER_NODE=${RANKS_PER_NODE:-${SLURM_GPUS_PER_NODE##*:}} PORT=${PORT:-29500}
FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
PID_FILE=$(mktemp -p "$PWD" .launcher.XXXXXX)
trap 'rm -f "$PID_FILE"' EXIT

# A launcher kills its ranks 30 seconds after it gets a signal, which is too soon for a large save. So the signal goes
# past it, to its children. Those on this node are enough, since all ranks then agree to stop.
trap 'pkill -TERM -P "$(cat "$PID_FILE")"' USR1

# shellcheck disable=SC2016  # Each node expands these.
srun bash -c '
  if [ "$SLURM_NODEID" = 0 ]; then echo $$ > "$PID_FILE"; fi
  exec composer -n "$RANKS_PER_NODE" --world_size $((RANKS_PER_NODE * SLURM_NNODES)) \
    --node_rank "$SLURM_NODEID" --base_rank $((RANKS_PER_NODE * SLURM_NODEID)) \
    --master_addr "$FIRST_NODE" --master_port "$PORT" -m composer_ext train "$@"' launcher "$@" &
step=$!

# A trap ends `wait` early, so wait again until the step has really ended.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
