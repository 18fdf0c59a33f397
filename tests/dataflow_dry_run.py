"""Builds the Dataflow job of a full-size RSNA conversion under Beam's dry run, and describes it as JSON."""

import json
import sys
from unittest import mock

from scanshard.beam_jobs import pipeline, runner_options

if __name__ == "__main__":
    options = runner_options.parse([*json.loads(sys.argv[1]), "--dry_run=true", "--no_auth"], ["gs://bucket/rsna"])
    tasks = [f"gs://bucket/run/dataset/.scanshard/tasks/{number:032x}.json" for number in range(9000)]
    with (
        mock.patch.object(pipeline, "_cancelling", wraps=pipeline._cancelling) as wait,
        mock.patch("apache_beam.io.gcp.gcsio.GcsIO"),  # only asked whether the bucket keeps deleted files
    ):
        pipeline.run_stage("write", tasks, options, None)
    job = wait.call_args.args[0].job
    graph = job.proto_pipeline.SerializeToString()
    print(
        json.dumps(
            {
                "name": job.proto.name,
                "bytes": len(graph),
                "has_image": b"registry.example/scanshard-dataflow@" in graph,
                "max_workers": job.options.get_all_options()["max_num_workers"],
            }
        )
    )
