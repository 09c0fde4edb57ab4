# The Dagster instance of a tensorkiln project. It is written once, and is yours to edit.
telemetry:
  enabled: false
nux:
  enabled: false
# One step at a time in each pool, which keeps two runs off the same GPUs.
concurrency:
  pools:
    default_limit: 1
    granularity: op
# Ends a run that died while it was starting, which would otherwise hold up its sensor.
run_monitoring:
  enabled: true
  free_slots_after_run_end_seconds: 60
# Sensors look often, and most looks find nothing.
retention:
  sensor:
    purge_after_days:
      skipped: 1
