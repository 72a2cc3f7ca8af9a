#!/bin/sh
# Usage: alertmanager.sh alertmanager FLAGS. Puts OFFMAP_ALERT_WEBHOOK into alertmanager.yml, which reads no variables.
set -eu
url=$(printf %s "${OFFMAP_ALERT_WEBHOOK:?}" | sed 's/[&|\\]/\\&/g')
config=$(mktemp)
sed "s|http://your-webhook.invalid|$url|" "$(dirname "$0")/alertmanager.yml" >"$config"
exec "$@" --config.file="$config"
