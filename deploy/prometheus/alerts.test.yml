# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a process that stays down, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="brainib-coordinator"}', values: 1 0 1 0x5}
      - {series: 'up{job="brainib-site"}', values: 1 0 1 0x5}
      - {series: 'up{job="other"}', values: 0x8}
    alert_rule_test:
      - {eval_time: 4m, alertname: BrainibCoordinatorDown}
      - {eval_time: 4m, alertname: BrainibSiteDown}
      - eval_time: 5m
        alertname: BrainibCoordinatorDown
        exp_alerts:
          - exp_labels: {severity: critical, job: brainib-coordinator}
            exp_annotations: {summary: The coordinator does not answer. Read its log.}
      - eval_time: 5m
        alertname: BrainibSiteDown
        exp_alerts:
          - exp_labels: {severity: critical, job: brainib-site}
            exp_annotations: {summary: The site's agent does not answer. Read its log.}

  - name: a certificate with 30 days and 5 minutes left, until it is renewed
    interval: 1m
    input_series:
      - {series: brainib_coordinator_certificate_expiry_timestamp_seconds, values: 2592300x7 31536000}
    alert_rule_test:
      - {eval_time: 5m, alertname: BrainibCertificateExpiring}
      - eval_time: 6m
        alertname: BrainibCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The certificate has less than 30 days left. Run `brainib coordinator renew`.
      - {eval_time: 8m, alertname: BrainibCertificateExpiring}

  - name: a lost connection, seen from both ends
    interval: 1m
    input_series:
      - {series: 'brainib_coordinator_site_connected{site="a"}', values: 1 0x20}
      - {series: 'brainib_coordinator_site_connected{site="b"}', values: 1 0x5 1x15}
      - {series: brainib_site_connected, values: 1 0x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: BrainibSiteAbsent}
      - {eval_time: 15m, alertname: BrainibSiteDisconnected}
      - eval_time: 16m
        alertname: BrainibSiteAbsent
        exp_alerts:
          - exp_labels: {severity: warning, site: a}
            exp_annotations: {summary: a is not connected. Ask it to run `brainib site check`.}
      - eval_time: 16m
        alertname: BrainibSiteDisconnected
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The site cannot reach the coordinator. Run `brainib site check`.}

  - name: a study that died, but not one that runs or has finished
    interval: 1m
    input_series:
      - {series: 'brainib_coordinator_study_unfinished{instance="died"}', values: 1x15}
      - {series: 'brainib_coordinator_study_running{instance="died"}', values: 1 0x15}
      - {series: 'brainib_coordinator_study_unfinished{instance="runs"}', values: 1x15}
      - {series: 'brainib_coordinator_study_running{instance="runs"}', values: 1x15}
      - {series: 'brainib_coordinator_study_unfinished{instance="finished"}', values: 1 0x15}
      - {series: 'brainib_coordinator_study_running{instance="finished"}', values: 1 0x15}
    alert_rule_test:
      - {eval_time: 10m, alertname: BrainibStudyStopped}
      - eval_time: 11m
        alertname: BrainibStudyStopped
        exp_alerts:
          - exp_labels: {severity: critical, instance: died}
            exp_annotations:
              summary: The study is unfinished and not running. See `brainib coordinator status`, then resume it.

  - name: a reply may take 30 minutes, and a decision a day
    interval: 1m
    input_series:
      - {series: 'brainib_coordinator_site_waiting_seconds{site="slow"}', values: 0+60x1450}
      - {series: 'brainib_coordinator_site_approved{site="slow"}', values: 1x1450}
      - {series: 'brainib_coordinator_site_waiting_seconds{site="undecided"}', values: 0+60x1450}
      - {series: 'brainib_coordinator_site_approved{site="undecided"}', values: 0x1450}
      - {series: brainib_site_offers, values: 1x9 0}
    alert_rule_test:
      - {eval_time: 4m, alertname: BrainibStudyOffered}
      - eval_time: 5m
        alertname: BrainibStudyOffered
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: A study awaits a decision. Run `brainib site approve`.}
      - {eval_time: 10m, alertname: BrainibStudyOffered}
      - {eval_time: 30m, alertname: BrainibStudyStalled}
      - eval_time: 31m
        alertname: BrainibStudyStalled
        exp_alerts:
          - exp_labels: {severity: warning, site: slow}
            exp_annotations: {summary: slow has owed a reply for over 30 minutes. See `brainib coordinator status`.}
      - {eval_time: 24h, alertname: BrainibApprovalOverdue}
      - eval_time: 24h1m
        alertname: BrainibApprovalOverdue
        exp_alerts:
          - exp_labels: {severity: info, site: undecided}
            exp_annotations: {summary: The study has waited over a day for the approval of undecided.}

  - name: one refusal is enough, unless it only makes the study wait
    interval: 1m
    input_series:
      - {series: 'brainib_coordinator_site_refusals_total{code="SITE_FAILURE"}', values: 0 0 1x20}
      - {series: 'brainib_coordinator_site_refusals_total{code="NOT_APPROVED"}', values: 0+20x22}
      - {series: 'brainib_site_refusals_total{code="BAD_SIGNATURE"}', values: 0 0 1x20}
      - {series: 'brainib_site_refusals_total{code="WITHDRAWN"}', values: 0+20x22}
    alert_rule_test:
      - eval_time: 2m
        alertname: BrainibStudyRefused
        exp_alerts:
          - exp_labels: {severity: warning, code: SITE_FAILURE}
            exp_annotations: {summary: A site refused with SITE_FAILURE. See `brainib coordinator status`.}
      - eval_time: 2m
        alertname: BrainibSiteRefused
        exp_alerts:
          - exp_labels: {severity: warning, code: BAD_SIGNATURE}
            exp_annotations: {summary: The site refused a request with BAD_SIGNATURE. Run `brainib site audit`.}
      - {eval_time: 20m, alertname: BrainibStudyRefused}
      - {eval_time: 20m, alertname: BrainibSiteRefused}

  - name: a caller that is turned away again and again, but not once, nor a port scan
    interval: 1m
    input_series:
      - {series: 'brainib_coordinator_refusals_total{reason="clock"}', values: 0+12x15}
      - {series: 'brainib_coordinator_refusals_total{reason="malformed"}', values: 0 1x15}
      - {series: 'brainib_coordinator_refusals_total{reason="route"}', values: 0+100x15}
    alert_rule_test:
      - {eval_time: 10m, alertname: BrainibCallersTurnedAway}
      - eval_time: 11m
        alertname: BrainibCallersTurnedAway
        exp_alerts:
          - exp_labels: {severity: warning, reason: clock}
            exp_annotations: {summary: The coordinator keeps turning callers away (clock).}
