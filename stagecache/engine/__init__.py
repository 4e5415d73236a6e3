"""The pipeline: list, plan, reserve, fetch, publish. `worker` runs in processes of its own."""
