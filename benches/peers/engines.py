"""How the peers that need setting up are started, with two cores each."""

import logging
import os
from typing import Any


def spark_session(partitions: int) -> Any:
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.memory": "8g",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": str(partitions),
    }
    return SparkSession.builder.master("local[2]").config(map=dict(settings)).getOrCreate()


def dask_client() -> Any:
    from dask.distributed import Client

    return Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.CRITICAL,
    )
