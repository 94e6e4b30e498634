# Keep the job of the role that this machine has. The rules and the dashboard rely on the jobs' names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: brainib-coordinator
    static_configs:
      - targets: ["127.0.0.1:9470"]
  - job_name: brainib-site
    static_configs:
      - targets: ["127.0.0.1:9472"]
