"""Runs in threads of one session leave its settings as they found them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from pyspark.sql import SparkSession

from sparkhf.spark.cluster.overrides import override_conf

NAME = "spark.sparkhf.test.setting"


@pytest.mark.parametrize("original", [None, "the user's"])
def test_blocks_that_overlap_keep_their_value_and_the_last_puts_the_original_back(spark, original):
    if original:
        spark.conf.set(NAME, original)
    first = ExitStack()
    second = ExitStack()
    first.enter_context(override_conf(spark, NAME, "changed"))
    second.enter_context(override_conf(SparkSession.getActiveSession(), NAME, "changed"))
    first.close()
    assert spark.conf.get(NAME) == "changed"
    second.close()
    assert spark.conf.get(NAME, None) == original
    spark.conf.unset(NAME)


def test_many_threads_each_see_the_setting_and_leave_no_trace(spark):
    def seen_within(_):
        with override_conf(spark, NAME, "changed"):
            return spark.conf.get(NAME, None)

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(seen_within, range(200))) == {"changed"}
    assert spark.conf.get(NAME, None) is None
