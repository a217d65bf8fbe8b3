<testsuites name="dlc-matrix" tests="1" failures="0" errors="1">
  <testsuite name="unprepared-host" tests="1" failures="0" errors="1" skipped="0" time="varies">
    <properties>
      <property name="dlc-matrix.status" value="failed" />
      <property name="dlc-matrix.reason" value="before-failed" />
      <property name="dlc-matrix.runtime" value="host" />
      <property name="dlc-matrix.image" value="varies" />
    </properties>
    <testcase classname="dlc-matrix" name="cell" time="varies">
      <error message="message">message</error>
    </testcase>
  </testsuite>
</testsuites>
