#!/bin/sh
# Usage: redis.sh redis-server. Redis reads its password from standard input, because arguments show in process lists.
exec "$@" - <<CONFIG
include $(dirname "$0")/redis.conf
requirepass ${REDIS_PASSWORD:?}
CONFIG
