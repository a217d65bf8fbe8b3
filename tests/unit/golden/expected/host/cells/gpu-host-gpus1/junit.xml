<testsuites name="dlc-matrix" tests="1" failures="0" errors="1">
  <testsuite name="gpu-host-gpus1" tests="1" failures="0" errors="1" skipped="0" time="varies">
    <properties>
      <property name="dlc-matrix.status" value="not-run" />
      <property name="dlc-matrix.reason" value="no-gpu" />
      <property name="dlc-matrix.diagnosis" value="gpu-not-visible" />
    </properties>
    <testcase classname="dlc-matrix" name="cell" time="varies">
      <error message="message">message</error>
    </testcase>
  </testsuite>
</testsuites>
