"""Settings that spare tests the JVM's fixed costs."""

ANY_JVM = (
    "-XX:ReservedCodeCacheSize=512m -XX:+UseSerialGC -XX:MetaspaceSize=1g -XX:+UseTransparentHugePages "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote -XX:-UsePerfData"
)
# Short jobs end before the optimizing compiler has paid for the core that it takes.
QUICK_JVM = f"{ANY_JVM} -XX:TieredStopAtLevel=1"
# In the session that most tests share it pays, for methods that are ten times as hot as it usually asks.
LONG_LIVED_JVM = (
    f"{ANY_JVM} -XX:Tier4InvocationThreshold=50000 -XX:Tier4MinInvocationThreshold=6000 "
    "-XX:Tier4CompileThreshold=150000 -XX:Tier4BackEdgeThreshold=200000 -XX:MaxInlineLevel=6"
)
# On tables this small, compiling and tasks are most of the time.
QUICK_SPARK = {
    "spark.executor.extraJavaOptions": QUICK_JVM,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "2",
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.ui.explainMode": "simple",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.sql.dataFrameQueryContext.enabled": "false",
}
# For the session that most tests share. Tests that start their own Spark keep these optimizations, as users do.
UNOPTIMIZED_SPARK = {
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.optimizer.dynamicPartitionPruning.enabled": "false",
    "spark.sql.optimizer.runtime.bloomFilter.enabled": "false",
    "spark.databricks.delta.stats.skipping": "false",
    "spark.broadcast.compress": "false",
    "spark.shuffle.compress": "false",
}
