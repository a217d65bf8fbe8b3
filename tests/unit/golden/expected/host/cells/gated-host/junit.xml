<testsuites name="dlc-matrix" tests="5" failures="1" errors="0">
  <testsuite name="gated-host" tests="5" failures="1" errors="0" skipped="2" time="varies">
    <properties>
      <property name="python" value="varies" />
      <property name="dlc-matrix.status" value="failed" />
      <property name="dlc-matrix.reason" value="gates-failed" />
      <property name="dlc-matrix.runtime" value="host" />
      <property name="dlc-matrix.image" value="varies" />
    </properties>
    <testcase classname="sample_tests" name="test_trains" time="varies" />
    <testcase classname="sample_tests" name="test_fits_in_memory" time="varies" />
    <testcase classname="sample_tests" name="test_evaluates" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="sample_tests" name="test_rounds" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="dlc-matrix" name="gate[accuracy &gt;= 0.9]" time="varies">
      <failure message="message">message</failure>
    </testcase>
  </testsuite>
</testsuites>
