groups:
  - name: brainib-coordinator
    rules:
      - alert: BrainibCoordinatorDown
        expr: up{job="brainib-coordinator"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not answer. Read its log.

      - alert: BrainibCertificateExpiring
        expr: brainib_coordinator_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: The certificate has less than 30 days left. Run `brainib coordinator renew`.

      - alert: BrainibSiteAbsent
        expr: brainib_coordinator_site_connected == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} is not connected. Ask it to run `brainib site check`."

      - alert: BrainibStudyStopped
        expr: brainib_coordinator_study_unfinished == 1 and brainib_coordinator_study_running == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The study is unfinished and not running. See `brainib coordinator status`, then resume it.

      - alert: BrainibStudyStalled
        expr: brainib_coordinator_site_waiting_seconds > 1800 and brainib_coordinator_site_approved == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} has owed a reply for over 30 minutes. See `brainib coordinator status`."

      - alert: BrainibApprovalOverdue
        expr: brainib_coordinator_site_waiting_seconds > 86400 and brainib_coordinator_site_approved == 0
        labels: {severity: info}
        annotations:
          summary: The study has waited over a day for the approval of {{ $labels.site }}.

      # The three codes that are left out only make a study wait.
      - alert: BrainibStudyRefused
        expr: increase(brainib_coordinator_site_refusals_total{code!~"NOT_APPROVED|WITHDRAWN|STOPPED"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A site refused with {{ $labels.code }}. See `brainib coordinator status`.

      # Any port scan causes `route`, so it is left out.
      - alert: BrainibCallersTurnedAway
        expr: increase(brainib_coordinator_refusals_total{reason!="route"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The coordinator keeps turning callers away ({{ $labels.reason }}).

  - name: brainib-site
    rules:
      - alert: BrainibSiteDown
        expr: up{job="brainib-site"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The site's agent does not answer. Read its log.

      - alert: BrainibSiteDisconnected
        expr: brainib_site_connected == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The site cannot reach the coordinator. Run `brainib site check`.

      - alert: BrainibStudyOffered
        expr: brainib_site_offers > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: A study awaits a decision. Run `brainib site approve`.

      - alert: BrainibSiteRefused
        expr: increase(brainib_site_refusals_total{code!~"NOT_APPROVED|WITHDRAWN|STOPPED"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The site refused a request with {{ $labels.code }}. Run `brainib site audit`.
