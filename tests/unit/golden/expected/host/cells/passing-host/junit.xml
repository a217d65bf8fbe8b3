<testsuites name="dlc-matrix" tests="5" failures="0" errors="0">
  <testsuite name="passing-host" tests="5" failures="0" errors="0" skipped="2" time="varies">
    <properties>
      <property name="python" value="varies" />
      <property name="dlc-matrix.status" value="passed" />
      <property name="dlc-matrix.reason" value="passed" />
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
    <testcase classname="dlc-matrix" name="gate[loss &lt;= 0.7]" time="varies" />
  </testsuite>
</testsuites>
