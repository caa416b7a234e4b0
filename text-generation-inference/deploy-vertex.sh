#!/usr/bin/env bash
# Usage: deploy-vertex.sh REGION IMAGE MODEL_ID [MACHINE_TYPE]
# Deploys the image to a new Vertex AI endpoint in gcloud's current project, and prints the endpoint's id.
set -euo pipefail
[ $# -ge 3 ] || { sed -n 's/^# Usage/Usage/p' "$0" >&2; exit 2; }
region=$1 image=$2 model_id=$3 machine=${4:-ct5lp-hightpu-4t}
name=optimum-tpu-$(date +%Y%m%d-%H%M%S)

# Vertex AI chooses the routes, and tells the server in AIP_PREDICT_ROUTE and AIP_HEALTH_ROUTE.
gcloud ai models upload --region="$region" --display-name="$name" \
    --container-image-uri="$image" \
    --container-ports=8080 \
    --container-env-vars="MODEL_ID=$model_id,JSON_OUTPUT=true" \
    --container-deployment-timeout-seconds=3600 >&2
gcloud ai endpoints create --region="$region" --display-name="$name" >&2

id_of() { gcloud ai "$1" list --region="$region" --filter="display_name=$name" --format='value(name.basename())'; }
model=$(id_of models)
endpoint=$(id_of endpoints)
echo "$endpoint"  # now, because a deployment goes on, and is billed, even if gcloud stops waiting for it
gcloud ai endpoints deploy-model "$endpoint" --region="$region" --display-name="$name" \
    --model="$model" \
    --machine-type="$machine" \
    --traffic-split=0=100 >&2
