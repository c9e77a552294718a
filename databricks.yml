# databricks bundle deploy -t dev --var catalog=main,schema=reviews
# docs/databricks.md says what these jobs expect, and what has never run on Databricks itself.
bundle:
  name: sparkhf

artifacts:
  wheel:
    type: whl
    path: .
    build: python3 -m pip wheel --no-deps --wheel-dir dist .

variables:
  catalog: {description: The Unity Catalog that holds the tables and the model, default: main}
  schema: {description: The schema in that catalog, default: sparkhf}
  volume:
    description: A Volume with labelled files in labelled/. Work files go there too.
    default: /Volumes/${var.catalog}/${var.schema}/sparkhf
  base_model: {description: The model to fine-tune, default: distilbert/distilbert-base-uncased}
  experiment: {description: The MLflow experiment, default: "/Users/${workspace.current_user.userName}/sparkhf"}
  runtime: {description: An ML runtime for CPUs, default: 17.3.x-cpu-ml-scala2.13}
  gpu_runtime: {description: An ML runtime for GPUs, default: 17.3.x-gpu-ml-scala2.13}
  cpu_node: {description: A node type of your cloud that has a local disk, default: m6id.2xlarge}
  gpu_node: {description: A node type with one GPU, default: g5.2xlarge}
  nodes: {description: Workers in each cluster, default: 2}

resources:
  jobs:
    score:
      name: sparkhf score
      schedule: {quartz_cron_expression: "0 0 3 * * ?", timezone_id: UTC}
      max_concurrent_runs: 1
      job_clusters:
        - &cpu
          job_cluster_key: cpu
          new_cluster:
            spark_version: ${var.runtime}
            node_type_id: ${var.cpu_node}
            num_workers: ${var.nodes}
            # This is the Dedicated access mode. Training, and scoring with a launcher, need its sparkContext.
            data_security_mode: SINGLE_USER
            spark_env_vars: {MLFLOW_REGISTRY_URI: databricks-uc}
      tasks:
        - &score
          task_key: score
          job_cluster_key: cpu
          libraries: &libraries [{whl: ./dist/*.whl}]
          # A retry resumes from the staging table or the last checkpoint.
          max_retries: 2
          min_retry_interval_millis: 60000
          python_wheel_task:
            package_name: sparkhf
            entry_point: sparkhf
            parameters:
              - infer
              - --model=models:/${var.catalog}.${var.schema}.classifier@champion
              - --input=${var.catalog}.${var.schema}.texts
              - --output=${var.catalog}.${var.schema}.texts_scored
              - --key=id

    enrich:
      name: sparkhf enrich
      schedule: {quartz_cron_expression: "0 0 2 * * ?", timezone_id: UTC}
      max_concurrent_runs: 1
      job_clusters: [*cpu]
      tasks:
        - task_key: enrich
          job_cluster_key: cpu
          libraries: *libraries
          max_retries: 2
          min_retry_interval_millis: 60000
          python_wheel_task:
            package_name: sparkhf
            entry_point: sparkhf
            parameters:
              - infer
              - --config=${workspace.file_path}/conf/tickets.yaml
              - --input=${var.catalog}.${var.schema}.tickets
              - --output=${var.catalog}.${var.schema}.tickets_enriched
              - --run-log=${var.catalog}.${var.schema}.sparkhf_runs

    retrain:
      name: sparkhf retrain
      max_concurrent_runs: 1
      job_clusters:
        - *cpu
        - job_cluster_key: gpu
          new_cluster:
            spark_version: ${var.gpu_runtime}
            node_type_id: ${var.gpu_node}
            num_workers: ${var.nodes}
            data_security_mode: SINGLE_USER
            spark_conf: {spark.task.resource.gpu.amount: "1"}
            spark_env_vars: {MLFLOW_REGISTRY_URI: databricks-uc}
            init_scripts: [{workspace: {destination: "${workspace.file_path}/scripts/databricks-init.sh"}}]
      tasks:
        - task_key: prepare
          job_cluster_key: cpu
          libraries: *libraries
          max_retries: 1
          python_wheel_task:
            package_name: sparkhf
            entry_point: sparkhf
            parameters:
              - prepare
              - --input=${var.volume}/labelled
              - --output=${var.catalog}.${var.schema}.labelled
              - --work-dir=${var.volume}/work
        - task_key: train
          depends_on: [{task_key: prepare}]
          job_cluster_key: gpu
          libraries: *libraries
          max_retries: 2
          min_retry_interval_millis: 60000
          python_wheel_task:
            package_name: sparkhf
            entry_point: sparkhf
            parameters:
              - train
              - --model=${var.base_model}
              - --input=${var.catalog}.${var.schema}.labelled_train
              - --validation=${var.catalog}.${var.schema}.labelled_validation
              - --register=${var.catalog}.${var.schema}.classifier
              - --experiment=${var.experiment}
              - --work-dir=${var.volume}/work
        - task_key: promote
          depends_on: [{task_key: train}]
          job_cluster_key: cpu
          libraries: *libraries
          max_retries: 1
          python_wheel_task:
            package_name: sparkhf
            entry_point: sparkhf
            parameters: [promote, "--model=${var.catalog}.${var.schema}.classifier", --alias=champion]
        - <<: *score
          depends_on: [{task_key: promote}]

targets:
  dev:
    default: true
    mode: development  # This mode pauses the schedule.
    variables: {schema: sparkhf_dev, nodes: 1}
  prod:
    mode: production
    workspace:
      root_path: /Workspace/Users/${workspace.current_user.userName}/.bundle/${bundle.name}/${bundle.target}
