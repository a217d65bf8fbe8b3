<testsuites name="dlc-matrix" tests="4" failures="1" errors="0">
  <testsuite name="failing-host" tests="4" failures="1" errors="0" skipped="2" time="varies">
    <properties>
      <property name="python" value="varies" />
      <property name="dlc-matrix.status" value="failed" />
      <property name="dlc-matrix.reason" value="tests-failed" />
      <property name="dlc-matrix.runtime" value="host" />
      <property name="dlc-matrix.image" value="varies" />
      <property name="dlc-matrix.diagnosis" value="cuda-oom" />
    </properties>
    <testcase classname="sample_tests" name="test_trains" time="varies" />
    <testcase classname="sample_tests" name="test_fits_in_memory" time="varies">
      <failure message="message">message</failure>
    </testcase>
    <testcase classname="sample_tests" name="test_evaluates" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="sample_tests" name="test_rounds" time="varies">
      <skipped message="message" />
    </testcase>
  </testsuite>
</testsuites>
