<testsuites name="dlc-matrix" tests="16" failures="2" errors="2">
  <testsuite name="passing-host" tests="5" failures="0" errors="0" skipped="2" time="varies">
    <properties>
      <property name="python" value="varies" />
      <property name="dlc-matrix.status" value="passed" />
      <property name="dlc-matrix.reason" value="passed" />
      <property name="dlc-matrix.runtime" value="host" />
      <property name="dlc-matrix.image" value="varies" />
    </properties>
    <testcase classname="passing-host.sample_tests" name="test_trains" time="varies" />
    <testcase classname="passing-host.sample_tests" name="test_fits_in_memory" time="varies" />
    <testcase classname="passing-host.sample_tests" name="test_evaluates" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="passing-host.sample_tests" name="test_rounds" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="passing-host.dlc-matrix" name="gate[loss &lt;= 0.7]" time="varies" />
  </testsuite>
  <testsuite name="failing-host" tests="4" failures="1" errors="0" skipped="2" time="varies">
    <properties>
      <property name="python" value="varies" />
      <property name="dlc-matrix.status" value="failed" />
      <property name="dlc-matrix.reason" value="tests-failed" />
      <property name="dlc-matrix.runtime" value="host" />
      <property name="dlc-matrix.image" value="varies" />
      <property name="dlc-matrix.diagnosis" value="cuda-oom" />
    </properties>
    <testcase classname="failing-host.sample_tests" name="test_trains" time="varies" />
    <testcase classname="failing-host.sample_tests" name="test_fits_in_memory" time="varies">
      <failure message="message">message</failure>
    </testcase>
    <testcase classname="failing-host.sample_tests" name="test_evaluates" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="failing-host.sample_tests" name="test_rounds" time="varies">
      <skipped message="message" />
    </testcase>
  </testsuite>
  <testsuite name="gated-host" tests="5" failures="1" errors="0" skipped="2" time="varies">
    <properties>
      <property name="python" value="varies" />
      <property name="dlc-matrix.status" value="failed" />
      <property name="dlc-matrix.reason" value="gates-failed" />
      <property name="dlc-matrix.runtime" value="host" />
      <property name="dlc-matrix.image" value="varies" />
    </properties>
    <testcase classname="gated-host.sample_tests" name="test_trains" time="varies" />
    <testcase classname="gated-host.sample_tests" name="test_fits_in_memory" time="varies" />
    <testcase classname="gated-host.sample_tests" name="test_evaluates" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="gated-host.sample_tests" name="test_rounds" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="gated-host.dlc-matrix" name="gate[accuracy &gt;= 0.9]" time="varies">
      <failure message="message">message</failure>
    </testcase>
  </testsuite>
  <testsuite name="unprepared-host" tests="1" failures="0" errors="1" skipped="0" time="varies">
    <properties>
      <property name="dlc-matrix.status" value="failed" />
      <property name="dlc-matrix.reason" value="before-failed" />
      <property name="dlc-matrix.runtime" value="host" />
      <property name="dlc-matrix.image" value="varies" />
    </properties>
    <testcase classname="unprepared-host.dlc-matrix" name="cell" time="varies">
      <error message="message">message</error>
    </testcase>
  </testsuite>
  <testsuite name="gpu-host-gpus1" tests="1" failures="0" errors="1" skipped="0" time="varies">
    <properties>
      <property name="dlc-matrix.status" value="not-run" />
      <property name="dlc-matrix.reason" value="no-gpu" />
      <property name="dlc-matrix.diagnosis" value="gpu-not-visible" />
    </properties>
    <testcase classname="gpu-host-gpus1.dlc-matrix" name="cell" time="varies">
      <error message="message">message</error>
    </testcase>
  </testsuite>
</testsuites>
